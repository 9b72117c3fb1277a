"""From usage logs to a bill."""
