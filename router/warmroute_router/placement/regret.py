"""Measures how short of memory a fleet is, by how much of what it computes it has computed before."""

from warmroute_index.hashing import KEY_BYTES

_SAMPLE_TOKENS = 512
"""One key is remembered for this many tokens."""

_MOST_KEYS = 2**16
"""In each of two generations, which together stand for 67 million tokens."""

_KEPT_PER_PROMPT = 0.995


class Regret:
    def __init__(self) -> None:
        self._newer: set[bytes] = set()
        self._older: set[bytes] = set()
        self._missed = 1.0
        self._repeated = 0.0

    @property
    def share(self) -> float:
        """Of the tokens that no worker held of late, those that had been sent before."""
        return self._repeated / self._missed

    def note_miss(self, chain: bytes, held_tokens: int, unit_tokens: int) -> None:
        """`held_tokens` is the longest match on any worker."""
        step = max(1, _SAMPLE_TOKENS // unit_tokens)
        first = -(-held_tokens // unit_tokens // step) * step
        keys = {chain[at : at + KEY_BYTES] for at in range(first * KEY_BYTES, len(chain), step * KEY_BYTES)}
        if not keys:
            return
        self._missed = _KEPT_PER_PROMPT * self._missed + len(keys)
        self._repeated = _KEPT_PER_PROMPT * self._repeated + len((keys & self._newer) | (keys & self._older))
        self._newer |= keys
        if len(self._newer) > _MOST_KEYS:
            self._older = self._newer
            self._newer = set()
