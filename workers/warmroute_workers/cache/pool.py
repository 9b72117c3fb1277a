"""The memory of one KV cache, as plain numbers.

Memory comes in equal pages. A block takes as many as its cache group needs, from anywhere, so groups of any size
draw on one budget. A block is in exactly one state:

- *pinned*: sequences use it, and it cannot be evicted;
- *idle*: no sequence uses it, but it keeps its names until it is evicted, least recently released first.

A block without a pin or a name is dissolved. A name belongs to one block at most, and goes when that block goes.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import repeat, takewhile
from typing import cast

Block = tuple[int, ...]
"""The numbers of its pages."""

BlockName = tuple[int, bytes]
"""A cache group's number and the hash of a prefix. A block has several if prompts end inside it."""


class BlockPool:
    def __init__(self, total_pages: int, on_evict: Callable[[BlockName, Block], None]) -> None:
        """`on_evict` hears of each name of an evicted block, while its pages still hold its KV."""
        self.total_pages = total_pages
        self.pinned_pages = 0
        self.on_idle: Callable[[BlockName, Block], None] | None = None
        """Hears of each name of a block that has lost its last pin."""
        self._on_evict = on_evict
        # Pages from this number up have never been used, so a huge pool costs nothing at first.
        self._first_unused = 0
        self._empty: list[int] = []
        self._pins: dict[Block, int] = {}
        self._idle: OrderedDict[Block, None] = OrderedDict()
        self._by_name: dict[BlockName, Block] = {}
        self._names: dict[Block, list[BlockName]] = {}

    @property
    def used_pages(self) -> int:
        return self._first_unused - len(self._empty)

    @property
    def available_pages(self) -> int:
        return self.total_pages - self.pinned_pages

    def __contains__(self, name: object) -> bool:
        return name in self._by_name

    def find(self, name: BlockName) -> Block | None:
        return self._by_name.get(name)

    def find_run(self, group: int, digests: Iterable[bytes]) -> list[Block]:
        """The blocks with these names, up to the first name that has none."""
        found = map(self._by_name.get, zip(repeat(group), digests))
        return cast(list[Block], list(takewhile(bool, found)))

    def is_pinned(self, block: Block) -> bool:
        return block in self._pins

    def allocate(self, pages: int) -> Block:
        """Pin a new block, evicting idle ones if need be. Check `available_pages` first."""
        while len(self._empty) < pages:
            if self._first_unused < self.total_pages:
                self._empty.append(self._first_unused)
                self._first_unused += 1
            else:
                self.evict(next(iter(self._idle)))
        block = tuple(self._empty[-pages:])
        del self._empty[-pages:]
        self._pins[block] = 1
        self.pinned_pages += pages
        return block

    def evict(self, idle: Block) -> None:
        del self._idle[idle]
        self._empty += idle
        for name in self._names.pop(idle):
            del self._by_name[name]
            self._on_evict(name, idle)

    def name(self, block: Block, name: BlockName) -> None:
        self._by_name[name] = block
        self._names.setdefault(block, []).append(name)

    def exchange(self, block: Block, twin: Block) -> None:
        """Move a pin, and all names, to a block that holds the same KV."""
        for name in self._names.pop(block, ()):
            self.name(twin, name)
        self.pin(twin)
        self.release(block)

    def pin(self, block: Block) -> None:
        if block in self._pins:
            self._pins[block] += 1
        else:
            del self._idle[block]
            self._pins[block] = 1
            self.pinned_pages += len(block)

    def release(self, block: Block) -> None:
        self._pins[block] -= 1
        if self._pins[block]:
            return
        del self._pins[block]
        self.pinned_pages -= len(block)
        if block in self._names:
            self._idle[block] = None
            if self.on_idle:
                for name in self._names[block]:
                    self.on_idle(name, block)
        else:
            self._empty += block
