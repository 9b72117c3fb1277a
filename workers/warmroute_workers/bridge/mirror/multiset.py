"""Counts hashes of which nearly all occur once. Those go through a set in bulk, several times as fast as a Counter."""

from collections.abc import Sequence


class Multiset:
    def __init__(self) -> None:
        self._members: set[bytes] = set()
        self._spare_copies: dict[bytes, int] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._members

    def add(self, digests: Sequence[bytes]) -> None:
        distinct = set(digests)
        if len(distinct) == len(digests) and self._members.isdisjoint(distinct):
            self._members |= distinct
            return
        for digest in digests:
            if digest in self._members:
                self._spare_copies[digest] = self._spare_copies.get(digest, 0) + 1
            self._members.add(digest)

    def remove(self, digests: Sequence[bytes]) -> None:
        if self._spare_copies.keys().isdisjoint(digests):
            self._members.difference_update(digests)
            return
        for digest in digests:
            if digest not in self._spare_copies:
                self._members.discard(digest)
            elif left := self._spare_copies.pop(digest) - 1:
                self._spare_copies[digest] = left
