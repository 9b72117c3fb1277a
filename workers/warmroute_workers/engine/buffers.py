"""Host memory for copies of blocks, which is used again once nothing refers to a copy.

The first touch of fresh memory can cost fifteen times as much as the copy, and would fall between two steps.
"""

import weakref
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

_PASSING_BYTES = 2**26
"""For copies on their way to a disk or a peer."""

Buffer = NDArray[np.uint8]


class Buffers:
    """One thread takes them, and any may let go of them."""

    def __init__(self) -> None:
        self.held_bytes = 0
        """In use or spare. Beyond what was reserved, spare ones are freed."""
        self._kept_bytes = _PASSING_BYTES
        self._spare: defaultdict[int, deque[Buffer]] = defaultdict(deque)

    def reserve(self, size_bytes: int, count: int) -> None:
        self._kept_bytes += count * size_bytes
        self.held_bytes += count * size_bytes
        self._spare[size_bytes].extend(np.ones(size_bytes, np.uint8) for _ in range(count))

    def take(self, size_bytes: int) -> Buffer:
        spare = self._spare[size_bytes]
        if spare:
            whole = spare.pop()
        else:
            whole = np.empty(size_bytes, np.uint8)
            self.held_bytes += size_bytes
        self._free_excess()
        view = whole[:]
        weakref.finalize(view, spare.append, whole).atexit = False
        return view

    def _free_excess(self) -> None:
        for spare in self._spare.values():
            while spare and self.held_bytes > self._kept_bytes:
                self.held_bytes -= len(spare.pop())
