"""A whole cluster on this machine: its own Redis, a Ray pool of workers, and a router."""
