"""What routers, workers and clients must agree on: the protocols, their values and their errors."""
