"""The link between a router and a worker: its values, their bytes, and the connection that carries them."""
