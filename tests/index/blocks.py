"""Named blocks for the index's tests. A block's name is its path: "ab" is the child of "a"."""

import hashlib
from dataclasses import replace

from warmroute_index.events import BlockRemoved, BlockStored
from warmroute_index.hashing import index_keys
from warmroute_index.layout import Layout
from warmroute_index.members import Member

_MEMBER = Member(
    "w", "", "test", "toy", "weights", "words", Layout.full_attention(16), 4096, 4096, True, "torch", "cpu"
)


def member(name, **changes):
    return replace(_MEMBER, name=name, address=f"{name}:1", **changes)


def digest(path):
    return hashlib.sha256(path.encode()).digest()


def prefixes(path):
    return [path[:depth] for depth in range(1, len(path) + 1)]


def key(path):
    return index_keys([digest(path)])


def keys(path):
    return index_keys(map(digest, prefixes(path)))


def stored(path):
    return BlockStored((digest(path),), digest(path[:-1]) if len(path) > 1 else None, 0, 16 * len(path))


def removed(path):
    return BlockRemoved(digest(path), 0)


def reachable(copies):
    """The blocks that a prompt could hit, given a Counter of copies."""
    return {path for path in copies if all(copies[prefix] > 0 for prefix in prefixes(path))}


def random_event(rng, copies):
    """Change `copies` by one block, anywhere in a small tree."""
    if held := sorted(+copies) if rng.random() < 0.4 else None:
        path = rng.choice(held)
        copies[path] -= 1
        return removed(path)
    path = "".join(rng.choices("ab", k=rng.randint(1, 4)))
    copies[path] += 1
    return stored(path)
