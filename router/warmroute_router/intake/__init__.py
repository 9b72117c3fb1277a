"""Turns a request into prompts that a worker can run, or says what is wrong with it."""
