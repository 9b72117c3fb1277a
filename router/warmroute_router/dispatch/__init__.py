"""Gets each prompt to its worker and back: hashing, the index lookup, the links, and moves after a loss."""
