"""A worker's end of the link: its port, and its connection from each router."""
