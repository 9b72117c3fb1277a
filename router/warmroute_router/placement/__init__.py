"""Chooses a worker for each prompt, and a moment to send it. No I/O, so the simulator runs this very code."""
