"""Text to token ids and back, skipping the text that has been seen before."""
