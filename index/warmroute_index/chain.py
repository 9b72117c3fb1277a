"""The unbroken prefixes that one full-attention group holds, by hash unit.

A unit is *held* while an entry covers it, and *unbroken* while it and all its ancestors are held. Evicting a parent
thus breaks off its descendants until it returns. Changes are reported parents first as units become unbroken, and
children first as they stop being so.
"""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(slots=True)
class _Held:
    parent: bytes | None
    entries: int = 1


class Chain:
    def __init__(self, on_change: Callable[[bytes, bool], None]) -> None:
        """`on_change` gets a unit, and whether it is unbroken now."""
        self.unbroken: set[bytes] = set()
        self._on_change = on_change
        self._held: dict[bytes, _Held] = {}
        self._children: dict[bytes | None, set[bytes]] = {}

    def add(self, digests: tuple[bytes, ...], parent: bytes | None) -> None:
        for digest in digests:
            self._add_unit(digest, parent)
            parent = digest

    def remove(self, digests: tuple[bytes, ...]) -> None:
        for digest in reversed(digests):
            self._remove_unit(digest)

    def _add_unit(self, digest: bytes, parent: bytes | None) -> None:
        if held := self._held.get(digest):
            held.entries += 1
            return
        self._held[digest] = _Held(parent)
        self._children.setdefault(parent, set()).add(digest)
        if parent is None or parent in self.unbroken:
            for unit in self._subtree(digest):
                self.unbroken.add(unit)
                self._on_change(unit, True)

    def _remove_unit(self, digest: bytes) -> None:
        held = self._held[digest]
        held.entries -= 1
        if held.entries:
            return
        if digest in self.unbroken:
            for unit in reversed(self._subtree(digest)):
                self.unbroken.remove(unit)
                self._on_change(unit, False)
        del self._held[digest]
        siblings = self._children[held.parent]
        siblings.remove(digest)
        if not siblings:
            del self._children[held.parent]

    def _subtree(self, digest: bytes) -> list[bytes]:
        """`digest` and the held units that descend from it without a hole, parents first."""
        units = [digest]
        for unit in units:
            units.extend(self._children.get(unit, ()))
        return units
