"""The back end for vLLM, from version 0.24."""
