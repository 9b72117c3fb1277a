"""The bridge: a worker that passes jobs to an outside server, and publishes what that server's cache holds."""
