"""Compiles a kernel for this machine, and runs it on torch's own threads.

A kernel does one *item* of work, such as a row. Its arguments are integers, and it gets a tensor as an address. So
nothing checks what it reads or writes: its caller must make sure of dtypes, shapes and strides.
"""

import ctypes
from array import array
from collections.abc import Callable

import torch
from llvmlite import binding, ir

from warmroute_workers.engine.cpu import support
from warmroute_workers.engine.cpu.language import Array, Code, Value

_VALUES_PER_THREAD = 2**14
"""A thread is not worth waking for fewer."""

_RUNS_PER_THREAD = 4
"""Threads claim items in runs. With several runs each, uneven items even out."""


def _host() -> tuple[str, str]:
    """The processor's name and its features, in LLVM's words."""
    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # Then the name stands for the features.
        return binding.get_host_cpu_name(), ""


class Kernel:
    def __init__(self, write: Callable[[Code, Value], None]) -> None:
        """`write` writes the code for the item of a given number. Ask `has_kernels` first."""
        name, features = _host()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            name, features, opt=2, jit=True
        )
        module = binding.parse_assembly(str(_module(write)))
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # Variables go to registers. The code is otherwise as it should run.
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        self._owner = binding.create_mcjit_compiler(module, machine)
        self._owner.finalize_object()
        self._address = self._owner.get_function_address("kernel")
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._address)

    def __call__(self, items: int, values: int, *arguments: int) -> None:
        """`values` is about how many all items read together."""
        threads = min(torch.get_num_threads(), items, values // _VALUES_PER_THREAD)
        if threads > 1 and support.run_on_threads:
            job = array("q", (0, max(1, items // (threads * _RUNS_PER_THREAD)), items, *arguments))
            # Always all of them, because OpenMP ends the threads that a smaller team leaves out.
            support.run_on_threads(self._address, job.buffer_info()[0], torch.get_num_threads(), 0)
        else:
            job = array("q", (0, items, items, *arguments))
            self._run(job.buffer_info()[0])


def _module(write: Callable[[Code, Value], None]) -> ir.Module:
    """A function of one job: the next item that nobody has claimed, a run's length, all items, and the arguments."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [ir.PointerType()]), "kernel")
    entry, claim, work, done = (function.append_basic_block() for _ in range(4))
    builder, (job,) = ir.IRBuilder(entry), function.args
    code = Code(builder, Array(builder, job, torch.int64) + 1)
    builder.branch(claim)
    builder.position_at_end(claim)
    run, items = code.integers(2)
    first = Value(builder, builder.atomic_rmw("add", job, run.raw, "monotonic"))
    builder.cbranch((first < items).raw, work, done)
    builder.position_at_end(work)
    with code.loop(first, (first + run).at_most(items)) as item:
        write(code, item)
    builder.branch(claim)
    builder.position_at_end(done)
    builder.ret_void()
    return module
