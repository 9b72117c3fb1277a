"""A prompt's digests as one value. A long prompt has thousands, and most turns read only a few."""

from collections.abc import Sequence
from typing import overload

from warmroute_index.hashing import DIGEST_BYTES


class Digests(Sequence[bytes]):
    def __init__(self, end_to_end: bytes) -> None:
        self._bytes = end_to_end
        self._starts = range(0, len(end_to_end), DIGEST_BYTES)

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, at: int) -> bytes: ...

    @overload
    def __getitem__(self, at: slice) -> list[bytes]: ...

    def __getitem__(self, at: int | slice) -> bytes | list[bytes]:
        if isinstance(at, slice):
            return [self._bytes[start : start + DIGEST_BYTES] for start in self._starts[at]]
        start = self._starts[at]
        return self._bytes[start : start + DIGEST_BYTES]
