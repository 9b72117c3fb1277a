"""Kernels for a CPU. LLVM compiles them in memory, for this machine, when a worker starts."""
