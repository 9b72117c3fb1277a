"""What a sample may say next, and where it ends."""
