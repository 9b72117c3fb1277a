"""Benchmarks are scripts, and import their neighbours by plain names."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
