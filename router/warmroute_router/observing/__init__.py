"""What operators see: metrics, request ids, the usage log and the status page."""
