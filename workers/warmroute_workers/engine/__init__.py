"""The torch engine: transformers' models over a paged KV cache."""
