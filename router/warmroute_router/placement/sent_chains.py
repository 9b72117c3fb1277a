"""The hash chains of the prompts in flight on one worker.

They are kept sorted, so the one that shares the most with a new chain is a neighbour of its place. Nothing here
loops over a chain's keys, of which a long prompt has thousands.
"""

from bisect import bisect_left, insort

from warmroute_index.hashing import KEY_BYTES

_MAX_KEPT_ANSWERS = 64


def common_units(one: bytes, other: bytes) -> int:
    if one[:KEY_BYTES] != other[:KEY_BYTES]:
        return 0
    low, high = 0, min(len(one), len(other)) // KEY_BYTES
    # A key covers all before it. Most pairs part early, so the probes start there and double.
    while low < high:
        middle = min(2 * low, (low + high) // 2)
        at = middle * KEY_BYTES
        if one[at : at + KEY_BYTES] == other[at : at + KEY_BYTES]:
            low = middle + 1
        else:
            high = middle
    return low


class SentChains:
    def __init__(self) -> None:
        self.distinct_units = 0
        self._chains: list[bytes] = []
        self._answers: dict[bytes, int] = {}  # Waiting prompts ask again and again.

    def __len__(self) -> int:
        return len(self._chains)

    def add(self, chain: bytes) -> None:
        self.distinct_units += len(chain) // KEY_BYTES - self.shared_units(chain)
        insort(self._chains, chain)
        self._answers.clear()

    def remove(self, chain: bytes) -> None:
        del self._chains[bisect_left(self._chains, chain)]
        self._answers.clear()
        self.distinct_units -= len(chain) // KEY_BYTES - self.shared_units(chain)

    def shared_units(self, chain: bytes) -> int:
        """The longest start of `chain` that any of them has."""
        if not self._chains:
            return 0
        if (units := self._answers.get(chain)) is None:
            if len(self._answers) == _MAX_KEPT_ANSWERS:
                self._answers.clear()
            units = self._answers[chain] = self._find_shared_units(chain)
        return units

    def _find_shared_units(self, chain: bytes) -> int:
        chains = self._chains
        at = bisect_left(chains, chain)
        before = common_units(chains[at - 1], chain) if at else 0
        return max(before, common_units(chains[at], chain)) if at < len(chains) else before

    def count_readers(self, chain: bytes, units: int) -> int:
        """How many of them start with the first `units` of `chain`."""
        prefix = chain[: units * KEY_BYTES]
        return bisect_left(self._chains, prefix + b"\xff" * KEY_BYTES) - bisect_left(self._chains, prefix)

    def part_at(self, chain: bytes, units: int) -> bool:
        """Whether those that start with the first `units` of `chain`, of which there must be one, share no more."""
        first = bisect_left(self._chains, chain[: units * KEY_BYTES])
        last = first + self.count_readers(chain, units) - 1
        return common_units(self._chains[first], self._chains[last]) == units
