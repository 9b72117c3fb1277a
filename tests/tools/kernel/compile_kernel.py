"""Compiles the kernel for GPUs that need not be here, and prints a line of JSON for each result.

This is a program of its own because Triton cannot compile in a process that interprets.
"""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from warmroute_workers.engine.triton_kernel import attend_tiles

ALIGNED = ("output", "queries", "plane", "token_stride", "head_stride")


def compile_kernel(capability, item, constants, options):
    signature = dict.fromkeys(attend_tiles.arg_names, "i32") | {"table": "*i32", "tiles": "*i32", "scale": "fp32"}
    signature |= dict.fromkeys(("output", "queries", "plane", "sinks"), f"*{item}")
    signature |= dict.fromkeys(constants, "constexpr")
    hints = {(attend_tiles.arg_names.index(name),): [["tt.divisibility", 16]] for name in ALIGNED}
    source = ASTSource(attend_tiles, signature, constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)


for job in json.load(sys.stdin):
    kernel = compile_kernel(**job)
    print(
        json.dumps(
            {"shared_bytes": kernel.metadata.shared, "ptx": kernel.asm["ptx"], "cubin_bytes": len(kernel.asm["cubin"])}
        )
    )
