"""The unbroken prefixes that one full-attention group holds, by hash unit.

A unit is *held* while an entry covers it, and *unbroken* while it and all its ancestors are held. Evicting a parent
thus breaks off its descendants until it returns. Changes are reported parents first as units become unbroken, and
children first as they stop being so.

Units come in *runs*, each unit the parent of the next. Most runs are a plain tail that nothing else touches, and most
units leave as the last of one. Both cases have a short cut.
"""

from collections.abc import Collection, Iterable, Sequence


class Chain:
    def __init__(self) -> None:
        self._parents: dict[bytes, bytes | None] = {}  # Of the held units. An unbroken one stands after its parent.
        self._broken: set[bytes] = set()
        self._spare_entries: dict[bytes, int] = {}
        self._children: dict[bytes, bytes | set[bytes]] = {}  # An only child needs no set.

    def is_unbroken(self, digest: bytes) -> bool:
        return digest in self._parents and digest not in self._broken

    def unbroken(self) -> list[bytes]:
        """Parents first."""
        return [digest for digest in self._parents if digest not in self._broken]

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

    def remove(self, digests: Iterable[bytes]) -> list[bytes]:
        """Count one entry less on each unit that is held. Returns the units that are no longer unbroken."""
        parents, children, spare_entries, broken = self._parents, self._children, self._spare_entries, self._broken
        lost: list[bytes] = []
        for digest in digests:
            if digest in children or digest in spare_entries or digest in broken:
                lost += self._remove_unit(digest) if digest in parents else ()
            elif digest in parents:
                lost.append(digest)
                if (parent := parents.pop(digest)) is not None and (siblings := children.pop(parent)) != digest:
                    self._keep_others(parent, siblings, digest)
        return lost

    def _would_be_plain(self, run: Sequence[bytes]) -> bool:
        """A held unit is its parent's child, so this also tells that the tail is new."""
        return self._children.keys().isdisjoint(run) and run[0] not in self._broken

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
        for unit in mended[1:]:
            self._broken.remove(unit)
            self._parents[unit] = self._parents.pop(unit)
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
        if parent is not None:
            self._keep_others(parent, self._children.pop(parent), digest)
        return broken

    def _keep_others(self, parent: bytes, siblings: bytes | set[bytes], gone: bytes) -> None:
        if isinstance(siblings, set):
            siblings.remove(gone)
            self._children[parent] = siblings if len(siblings) > 1 else siblings.pop()

    def _subtree(self, digest: bytes) -> list[bytes]:
        """`digest` and the held units that descend from it without a hole, parents first."""
        units = [digest]
        for unit in units:
            below: bytes | Collection[bytes] = self._children.get(unit, ())
            units += (below,) if isinstance(below, bytes) else below
        return units
