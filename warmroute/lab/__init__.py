"""Tools for measuring and comparing: none of this serves real requests."""
