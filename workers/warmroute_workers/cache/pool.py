"""The blocks of one KV cache, as plain numbers.

A block is in exactly one state:

- *empty*: it holds nothing that anyone could find;
- *pinned*: sequences use it, and it cannot be evicted;
- *idle*: no sequence uses it, but it keeps its name until it is evicted, least recently released first.

A name belongs to one block at most.
"""

from collections import OrderedDict
from collections.abc import Callable

BlockName = tuple[int, bytes]
"""A cache group's number and a block hash."""


class BlockPool:
    def __init__(self, total_blocks: int, on_evict: Callable[[BlockName], None]) -> None:
        self.total_blocks = total_blocks
        self._on_evict = on_evict
        # Blocks from this number up have never been used, so a huge pool costs nothing at first.
        self._first_unused = 0
        self._empty: list[int] = []
        self._pins: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[BlockName, int] = {}
        self._names: dict[int, BlockName] = {}

    @property
    def pinned_blocks(self) -> int:
        return len(self._pins)

    @property
    def used_blocks(self) -> int:
        return self._first_unused - len(self._empty)

    @property
    def available_blocks(self) -> int:
        return self.total_blocks - self.pinned_blocks

    def find(self, name: BlockName) -> int | None:
        return self._by_name.get(name)

    def is_pinned(self, block: int) -> bool:
        return block in self._pins

    def allocate(self) -> int:
        """Pin an empty block, evicting an idle one if there is none. Check `available_blocks` first."""
        if self._empty:
            block = self._empty.pop()
        elif self._first_unused < self.total_blocks:
            block = self._first_unused
            self._first_unused += 1
        else:
            block, _ = self._idle.popitem(last=False)
            name = self._names.pop(block)
            del self._by_name[name]
            self._on_evict(name)
        self._pins[block] = 1
        return block

    def name(self, block: int, name: BlockName) -> None:
        self._by_name[name] = block
        self._names[block] = name

    def pin(self, block: int) -> None:
        self._idle.pop(block, None)
        self._pins[block] = self._pins.get(block, 0) + 1

    def release(self, block: int) -> None:
        self._pins[block] -= 1
        if self._pins[block]:
            return
        del self._pins[block]
        if block in self._names:
            self._idle[block] = None
        else:
            self._empty.append(block)
