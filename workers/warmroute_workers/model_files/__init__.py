"""Finds a model's files, and reads from them what can run. This loads neither torch nor transformers."""
