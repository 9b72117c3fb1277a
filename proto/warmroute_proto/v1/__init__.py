"""Version 1 of the protocols. `make protos` generates the stubs from the .proto files."""
