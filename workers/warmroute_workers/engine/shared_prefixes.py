"""Finds the sequences of a step whose contexts begin with the same slots, so that those are read once for all."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Sharers(NamedTuple):
    numbers: list[int]
    shared_slots: int

    @property
    def saved_slots(self) -> int:
        return (len(self.numbers) - 1) * self.shared_slots


def find_sharers(contexts: list[NDArray[np.int64]], least_saved_slots: int) -> list[Sharers]:
    """Groups of `contexts`, none in two, that each save at least that many reads and together as many as they can.

    Where all share a short prefix and some a long one, either may win.
    """
    if len(contexts) < 2:
        return []
    # Once sorted, a run of contexts shares what its least alike neighbours share.
    order = sorted(range(len(contexts)), key=lambda number: contexts[number].tobytes())
    common = [_common_slots(contexts[left], contexts[right]) for left, right in pairwise(order)]

    def best(start: int, end: int) -> list[Sharers]:
        if end - start < 2:
            return []
        whole = Sharers(order[start:end], min(common[start : end - 1]))
        cuts = [start, *(at for at in range(start + 1, end) if common[at - 1] == whole.shared_slots), end]
        parts = [sharers for run in pairwise(cuts) for sharers in best(*run)]
        needed = max(least_saved_slots, sum(sharers.saved_slots for sharers in parts))
        return [whole] if whole.saved_slots >= needed else parts

    return best(0, len(order))


def _common_slots(left: NDArray[np.int64], right: NDArray[np.int64]) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length
