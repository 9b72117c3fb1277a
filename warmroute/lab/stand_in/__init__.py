"""A stand-in for a vLLM server: the simulated engine behind vLLM's HTTP and event interfaces."""
