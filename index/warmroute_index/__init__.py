"""The prefix index: block hashes, the hit rule, and who holds which block, kept in Redis."""
