"""The unbroken prefixes that one full-attention group holds, by hash unit.

A unit is *held* while an entry covers it, and *unbroken* while it and all its ancestors are held. Evicting a parent
thus breaks off its descendants until it returns. Changes are reported parents first as units become unbroken, and
children first as they stop being so.

Units come and go in *runs*, each unit the parent of the next. Most runs are a plain tail that nothing else touches.
Those take a few operations on whole tables, several times as fast as unit by unit.
"""

from collections.abc import Collection, Sequence


class Chain:
    def __init__(self) -> None:
        self._parents: dict[bytes, bytes | None] = {}  # Of the held units.
        self._broken: set[bytes] = set()
        self._spare_entries: dict[bytes, int] = {}
        self._children: dict[bytes, bytes | set[bytes]] = {}  # An only child needs no set.

    def is_unbroken(self, digest: bytes) -> bool:
        return digest in self._parents and digest not in self._broken

    def add(self, run: Sequence[bytes], parent: bytes | None) -> list[bytes]:
        """Count one more entry on each unit. Returns the units that have become unbroken."""
        mended = self._add_unit(run[0], parent)
        tail = run[1:]
        if tail and self._would_be_plain(run):
            self._parents.update(zip(tail, run, strict=False))
            self._children.update(zip(run, tail, strict=False))
            return [*mended, *tail]
        for digest, before in zip(tail, run, strict=False):
            mended += self._add_unit(digest, before)
        return mended

    def remove(self, run: Sequence[bytes]) -> list[bytes]:
        """Count one entry less on each unit. Returns the units that are no longer unbroken."""
        tail = run[:0:-1]
        if tail and self._is_plain(run):
            for digest, parent in zip(run[1:], run, strict=False):
                del self._parents[digest], self._children[parent]
            return [*tail, *self._remove_unit(run[0])]
        return [unit for digest in reversed(run) for unit in self._remove_unit(digest)]

    def _would_be_plain(self, run: Sequence[bytes]) -> bool:
        """A held unit is its parent's child, so this also tells that the tail is new."""
        return self._children.keys().isdisjoint(run) and run[0] not in self._broken

    def _is_plain(self, run: Sequence[bytes]) -> bool:
        has_no_branch = [*map(self._children.get, run)] == [*run[1:], None]
        return has_no_branch and run[0] not in self._broken and self._spare_entries.keys().isdisjoint(run)

    def _add_unit(self, digest: bytes, parent: bytes | None) -> list[bytes]:
        if digest in self._parents:
            self._spare_entries[digest] = self._spare_entries.get(digest, 0) + 1
            return []
        self._parents[digest] = parent
        if parent is not None:
            if isinstance(siblings := self._children.setdefault(parent, digest), set):
                siblings.add(digest)
            elif siblings != digest:
                self._children[parent] = {siblings, digest}
            if not self.is_unbroken(parent):
                self._broken.add(digest)
                return []
        mended = self._subtree(digest)
        self._broken.difference_update(mended)
        return mended

    def _remove_unit(self, digest: bytes) -> list[bytes]:
        if digest in self._spare_entries:
            if left := self._spare_entries.pop(digest) - 1:
                self._spare_entries[digest] = left
            return []
        broken = [] if digest in self._broken else self._subtree(digest)[::-1]
        self._broken.update(broken)
        self._broken.remove(digest)
        parent = self._parents.pop(digest)
        if parent is not None and isinstance(siblings := self._children.pop(parent), set):
            siblings.remove(digest)
            self._children[parent] = siblings if len(siblings) > 1 else siblings.pop()
        return broken

    def _subtree(self, digest: bytes) -> list[bytes]:
        """`digest` and the held units that descend from it without a hole, parents first."""
        units = [digest]
        for unit in units:
            below: bytes | Collection[bytes] = self._children.get(unit, ())
            units += (below,) if isinstance(below, bytes) else below
        return units
