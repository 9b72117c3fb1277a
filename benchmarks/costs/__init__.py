"""The parts of benchmarks/router.py.

What is sent: `texts`, `conversations`, `agent_bodies`. Who takes it: `model`, `stage`.
How it is sent and counted: `apis`, `callers`, `rounds`. The rows themselves are in `rows`.
"""
