"""Workers: an engine behind the worker protocol, which publishes its cache to the index."""
