"""The Responses and Messages APIs, which coding agents speak, on our own workers."""
