"""The unbroken prefixes that one full-attention group holds, by hash unit.

A unit is *held* while an entry covers it, and *unbroken* while it and all its ancestors are held. Evicting a parent
thus breaks off its descendants until it returns. Changes are reported parents first as units become unbroken, and
children first as they stop being so.
"""

from collections.abc import Callable, Collection


class Chain:
    """Every block of a worker passes through here twice, so the usual unit, with one entry and child, has no object."""

    def __init__(self, on_change: Callable[[bytes, bool], None]) -> None:
        """`on_change` gets a unit, and whether it is unbroken now."""
        self._on_change = on_change
        self._parents: dict[bytes, bytes | None] = {}  # Of the held units.
        self._broken: set[bytes] = set()
        self._spare_entries: dict[bytes, int] = {}
        self._children: dict[bytes, bytes | set[bytes]] = {}

    def is_unbroken(self, digest: bytes) -> bool:
        return digest in self._parents and digest not in self._broken

    def add(self, digests: tuple[bytes, ...], parent: bytes | None) -> None:
        parents, children = self._parents, self._children
        for digest in digests:
            if digest in parents:
                self._spare_entries[digest] = self._spare_entries.get(digest, 0) + 1
            else:
                parents[digest] = parent
                if parent is not None and (others := children.setdefault(parent, digest)) is not digest:
                    if isinstance(others, set):
                        others.add(digest)
                    else:
                        children[parent] = {others, digest}
                if parent is not None and (parent not in parents or parent in self._broken):
                    self._broken.add(digest)
                else:
                    self._on_change(digest, True)
                    if digest in children:
                        for unit in self._descendants(digest):
                            self._broken.remove(unit)
                            self._on_change(unit, True)
            parent = digest

    def remove(self, digests: tuple[bytes, ...]) -> None:
        children = self._children
        for digest in digests[::-1]:
            if digest in self._spare_entries:
                if left := self._spare_entries.pop(digest) - 1:
                    self._spare_entries[digest] = left
                continue
            if digest in self._broken:
                self._broken.remove(digest)
            else:
                if digest in children:
                    for unit in reversed(self._descendants(digest)):
                        self._broken.add(unit)
                        self._on_change(unit, False)
                self._on_change(digest, False)
            if (parent := self._parents.pop(digest)) is not None and isinstance(siblings := children.pop(parent), set):
                siblings.remove(digest)
                children[parent] = siblings if len(siblings) > 1 else siblings.pop()

    def _descendants(self, digest: bytes) -> list[bytes]:
        """The held units that descend from `digest` without a hole, parents first."""
        units = [digest]
        for unit in units:
            below: bytes | Collection[bytes] = self._children.get(unit, ())
            units += (below,) if isinstance(below, bytes) else below
        return units[1:]
