"""The parts of `largest.py`."""
