"""Finds the hashes at which a prompt's hit grows, so that a lookup need know nothing of cache groups.

A *resume point* is such a hash, with how far before it the hit ends. A longer hit never needs a shallower entry
than a shorter one does, so a worker's deepest point on a prompt is its exact hit. Each point also sets a *marker*
on the first hash of its stretch of units, and a lookup skips the stretches that have none.

Whether a hash is a point depends on the entries shortly before it and on the full-attention chains alone. So the
hit rule is applied again only near a change.
"""

import struct
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from warmroute_index.chain import Chain
from warmroute_index.events import BlockStored
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.hit_rule import hit_tokens
from warmroute_index.layout import GroupKind, Layout

STRETCH_UNITS = 64
ANY_STRETCH = bytes(KEY_BYTES)
"""The marker of a point whose stretch has a start that no entry covers, as without full attention."""

_TAG = struct.Struct(">II")
"""How many units before the point the hit ends: for a prompt that goes on, and for one that ends there (or 0)."""

OnChange = Callable[[bytes, bool], None]


@dataclass(slots=True)
class _Link:
    parent: bytes | None
    end_tokens: int
    entries: int = 1


class ResumePoints:
    def __init__(
        self,
        layout: Layout,
        entries: Sequence[Container[bytes]],
        chains: Mapping[int, Chain],
        on_point: OnChange,
        on_marker: OnChange,
    ) -> None:
        """`entries` and `chains` are live views, by cache group. A point is reported as its key, then its tag."""
        self._layout = layout
        self._entries = entries
        self._chains = chains
        self._on_point = on_point
        self._on_marker = on_marker
        # How far past a hit its deepest entry can lie, and how far past an entry a point can depend on it.
        self._overhang_tokens = max(
            layout.drop_tokens(group) + (group.block_tokens if layout.partial_hits else 0) for group in layout.groups
        )
        self._reach_tokens = self._overhang_tokens + max(group.window_tokens or 0 for group in layout.groups)
        self._links: dict[bytes, _Link] = {}
        self._children: dict[bytes | None, set[bytes]] = {}
        self._changed: dict[bytes, int] = {}
        self._points: dict[bytes, tuple[bytes, bytes]] = {}  # By hash: the point, and its marker.
        self._markers: Counter[bytes] = Counter()

    def points(self) -> list[bytes]:
        """As last reported."""
        return [point for point, _ in self._points.values()]

    def markers(self) -> list[bytes]:
        return [*self._markers]

    def note_entry(self, entry: BlockStored, is_held: bool) -> None:
        """Call this after the chains have an entry, and after they have lost it."""
        self._changed[entry.digests[-1]] = entry.end_tokens
        if self._layout.groups[entry.group].kind is GroupKind.RECURRENT:
            return
        unit = self._layout.hash_unit_tokens
        parent, end = entry.parent, entry.end_tokens - len(entry.digests) * unit
        for digest in entry.digests:
            end += unit
            self._changed[digest] = end
            self._link(digest, parent, end) if is_held else self._unlink(digest)
            parent = digest

    def note_chain(self, digest: bytes) -> None:
        if link := self._links.get(digest):  # A unit without a link is new, and `note_entry` follows.
            self._changed[digest] = link.end_tokens

    def update(self) -> None:
        """Report the points and markers that have changed since the last call."""
        for digest, end_tokens in self._near_changes():
            tag = self._tag(digest, end_tokens)
            point = digest[:KEY_BYTES] + tag if tag else None
            old_point, old_marker = self._points.get(digest, (None, b""))
            if point == old_point:
                continue
            if old_point:
                del self._points[digest]
                self._on_point(old_point, False)
                self._count_marker(old_marker, -1)
            if point:
                marker = self._stretch_start(digest, end_tokens)
                self._points[digest] = point, marker
                self._on_point(point, True)
                self._count_marker(marker, 1)

    def _near_changes(self) -> Iterator[tuple[bytes, int]]:
        changed, self._changed = self._changed, {}
        seen: set[bytes] = set()
        # Deepest first: a hash that was seen then has had its descendants searched at least as far.
        for seed in sorted(changed.items(), key=lambda item: -item[1]):
            stack = [seed]
            while stack:
                digest, end_tokens = stack.pop()
                if digest not in seen and end_tokens <= seed[1] + self._reach_tokens:
                    seen.add(digest)
                    yield digest, end_tokens
                    below = end_tokens + self._layout.hash_unit_tokens
                    stack += [(child, below) for child in self._children.get(digest, ())]

    def _tag(self, digest: bytes, end_tokens: int) -> bytes | None:
        """None unless the hit grows at this hash."""
        if not any(digest in entries for entries in self._entries):
            return None
        layout, unit, path = self._layout, self._layout.hash_unit_tokens, [digest]

        def digest_at(end: int) -> bytes:
            return self._ancestor(path, (end_tokens - end) // unit)

        least_tokens = max(1, end_tokens - self._overhang_tokens)
        unbroken_tokens = least_tokens - least_tokens % layout.scheduler_block_tokens
        if unbroken_tokens and not all(c.is_unbroken(digest_at(unbroken_tokens)) for c in self._chains.values()):
            return None

        def hit(prompt_tokens: int, shared_tokens: int) -> int:
            return hit_tokens(
                layout,
                prompt_tokens,
                lambda group, end: end <= shared_tokens and digest_at(end) in self._entries[group],
                unbroken_tokens=min(unbroken_tokens, shared_tokens),
                least_tokens=least_tokens,
            )

        going_on = hit(end_tokens + 1, end_tokens)
        if not going_on or going_on <= (before := hit(end_tokens - unit + 1, end_tokens - unit)):
            return None
        ending = hit(end_tokens, end_tokens)
        return _TAG.pack((end_tokens - going_on) // unit, (end_tokens - ending) // unit if ending > before else 0)

    def _stretch_start(self, digest: bytes, end_tokens: int) -> bytes:
        steps = (end_tokens // self._layout.hash_unit_tokens - 1) % STRETCH_UNITS
        return self._ancestor([digest], steps)[:KEY_BYTES] or ANY_STRETCH

    def _ancestor(self, path: list[bytes], steps: int) -> bytes:
        """The hash `steps` above `path[0]`, or b"" if that is unknown. `path` keeps those found on the way."""
        while len(path) <= steps:
            link = self._links.get(path[-1])
            if link is None or link.parent is None:
                return b""
            path.append(link.parent)
        return path[steps]

    def _count_marker(self, marker: bytes, change: int) -> None:
        before = self._markers[marker]
        self._markers[marker] += change
        if not before or not self._markers[marker]:
            self._on_marker(marker, not before)
            if before:
                del self._markers[marker]

    def _link(self, digest: bytes, parent: bytes | None, end_tokens: int) -> None:
        if link := self._links.get(digest):
            link.entries += 1
        else:
            self._links[digest] = _Link(parent, end_tokens)
            self._children.setdefault(parent, set()).add(digest)

    def _unlink(self, digest: bytes) -> None:
        link = self._links[digest]
        link.entries -= 1
        if not link.entries:
            del self._links[digest]
            self._children[link.parent].remove(digest)
            if not self._children[link.parent]:
                del self._children[link.parent]
