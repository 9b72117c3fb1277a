"""The bridge: a worker that passes jobs to a vLLM server, and publishes what that server's cache holds."""
