"""The prompts that this router has lately sent to one worker: a guess at its cache, for when the index knows less."""

from warmroute_router.placement.sent_chains import SentChains

_MAX_BYTES = 2**22
"""Of chains, for each worker. That is about eight million tokens of prompts, shared starts counted each time."""

_CHAIN_BYTES = 200
"""What Python spends on a chain beside its keys."""


class SentHistory:
    def __init__(self) -> None:
        self.is_needed = False
        """Whether the index may lack what the server holds."""
        self._chains = SentChains()
        self._by_age: dict[bytes, None] = {}
        self._bytes = 0

    def add(self, chain: bytes, cache_units: int) -> None:
        """The oldest are forgotten once all would not fit a cache of that size."""
        if chain in self._by_age:
            del self._by_age[chain]
        else:
            self._chains.add(chain)
            self._bytes += _CHAIN_BYTES + len(chain)
        self._by_age[chain] = None
        while self._bytes > _MAX_BYTES or self._chains.distinct_units > cache_units:
            oldest = next(iter(self._by_age))
            del self._by_age[oldest]
            self._chains.remove(oldest)
            self._bytes -= _CHAIN_BYTES + len(oldest)

    def guess_units(self, chain: bytes, *, is_blind: bool = False) -> int:
        """`is_blind` if the index could not be asked."""
        return self._chains.shared_units(chain) if self.is_needed or is_blind else 0
