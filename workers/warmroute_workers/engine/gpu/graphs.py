"""Records a function's launches as a CUDA graph, which the device then runs without Python."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from warmroute_workers.engine.decoders import Hidden

Replay = Callable[[], Hidden]


class Recorder:
    """Makes graphs that share their working memory, so only one may run at a time."""

    def __init__(self) -> None:
        gc.collect()  # Freeing some earlier graph in the middle of a capture would spoil it.
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def record(self, run: Callable[[], Hidden]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            with _forbidding_waits():
                run()  # Kernels cannot be compiled in a capture.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                hidden = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)

        def replay() -> Hidden:
            graph.replay()
            return hidden

        return replay


@contextmanager
def _forbidding_waits() -> Iterator[None]:
    """In a capture, a wait for the device would fail too, but could leave CUDA unusable."""
    with warnings.catch_warnings(action="ignore"):  # Torch calls this mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
