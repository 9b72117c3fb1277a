"""The cache of KV on a disk."""
