"""Turns the events of a cache that is a tree of *pages*, as SGLang's is, into events of our blocks.

    pages   [a][b][c][d][e][f][g][h][i]
    blocks  [    d     ][    h     ] i      named for their last page; i waits for the rest of its block

Rules:

- A tree evicts a page only after all behind it. So a block is held for as long as its last page is.
- A tree stores a prefix once. A second copy belongs to a namespace that events do not show, and that we never ask for.
  It is not claimed, and the removal of either copy ends the claim.
- A parent that was never announced is looked for in the prompts lately sent, to learn where in a block it lies.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from warmroute_proto.token_ids import ID_BYTES, pack_ids, unpack_ids
from warmroute_servers.backend import BlockName, Cleared, Event, Malformed, Removed, Stored
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts


class _Block(msgspec.Struct, gc=False):
    """As far as one store has filled it. Its pages share this."""

    parent: BlockName | None
    token_ids: bytes
    names: tuple[BlockName, ...]
    """Of its last pages."""


class Pages:
    def __init__(self, page_tokens: int, block_tokens: int, recent: RecentPrompts) -> None:
        self._page_tokens = page_tokens
        self._block_tokens = block_tokens
        self._recent = recent
        self.clear()

    def clear(self) -> None:
        self._blocks: defaultdict[str | None, dict[BlockName, _Block]] = defaultdict(dict)
        """By the medium and the page."""

    def regroup(self, events: Sequence[Event]) -> Iterator[Event]:
        for event in events:
            if isinstance(event, Stored | Removed) and not (event.is_in_main_cache or event.tier):
                yield event
            elif isinstance(event, Stored):
                try:
                    yield from self._store(event)
                except ValueError as error:
                    yield Malformed(str(error), may_remove=False)
            elif isinstance(event, Removed):
                self._remove(event)
                yield event
            else:
                if isinstance(event, Cleared) or event.may_remove:
                    self.clear()
                yield event

    def _remove(self, event: Removed) -> None:
        held = self._blocks[event.medium]
        for name in event.block_hashes:
            held.pop(name, None)

    def _store(self, event: Stored) -> Iterator[Stored]:
        """Raises ValueError."""
        names = event.block_hashes
        if event.block_size != self._page_tokens or len(event.token_ids) != len(names) * self._page_tokens:
            raise ValueError(f"{len(event.token_ids)} tokens do not make {len(names)} pages of {self._page_tokens}")
        held = self._blocks[event.medium]
        repeats = next((at for at, name in enumerate(names) if name not in held), len(names))
        if repeats == len(names):
            return
        parent = names[repeats - 1] if repeats else event.parent_block_hash
        token_ids = pack_ids(event.token_ids[repeats * self._page_tokens :])
        names = names[repeats:]
        if start := self._find_start(event, parent, token_ids):
            yield from self._fill(event, start, names, token_ids)

    def _find_start(self, event: Stored, parent: BlockName | None, token_ids: bytes) -> _Block | None:
        """The part of a block that comes before the store's tokens."""
        if parent is None or self._page_tokens == self._block_tokens:
            return _Block(parent, b"", ())
        block = next((held[parent] for held in self._blocks.values() if parent in held), None)
        if block is None:
            block = self._search_prompts(event, parent, token_ids)
            if block is None:
                return None
            self._blocks[event.medium][parent] = block
        later_pages = len(block.names) - 1 - block.names.index(parent)
        before = block.token_ids[: len(block.token_ids) - later_pages * self._page_tokens * ID_BYTES]
        if len(before) == self._block_tokens * ID_BYTES:
            return _Block(parent, b"", ())
        return _Block(block.parent, before, ())

    def _search_prompts(self, event: Stored, parent: BlockName, token_ids: bytes) -> _Block | None:
        """The block before it has no known name, so the parent's stands for that. It goes no later."""
        found = set()
        for prompt, position in self._recent.find(token_ids, event.lora_name or "", self._page_tokens):
            start = (position - 1) // self._block_tokens * self._block_tokens
            found.add((start == 0, prompt.token_ids[start * ID_BYTES : position * ID_BYTES]))
        if len(found) != 1:
            return None
        is_first, before = found.pop()
        return _Block(None if is_first else parent, before, (parent,))

    def _fill(self, event: Stored, start: _Block, names: list[BlockName], token_ids: bytes) -> Iterator[Stored]:
        """Note the pages. Yields the store of the blocks that they complete."""
        held = self._blocks[event.medium]
        block_bytes = self._block_tokens * ID_BYTES
        page_bytes = self._page_tokens * ID_BYTES
        earlier_pages = len(start.token_ids) // page_bytes
        token_ids = start.token_ids + token_ids
        whole_names = []
        parent = start.parent
        for at in range(0, len(token_ids), block_bytes):
            own = names[max(at // page_bytes - earlier_pages, 0) : (at + block_bytes) // page_bytes - earlier_pages]
            block = _Block(parent, token_ids[at : at + block_bytes], tuple(own))
            held.update(dict.fromkeys(own, block))
            if len(block.token_ids) == block_bytes:
                parent = own[-1]
                whole_names.append(parent)
        if not whole_names:
            return
        all_ids = [*unpack_ids(token_ids)]
        whole_tokens = len(whole_names) * self._block_tokens
        lookahead = event.lookahead_token_ids
        if lookahead and whole_tokens < len(all_ids):
            lookahead = [[all_ids[whole_tokens]]]
        yield replace(
            event,
            block_hashes=whole_names,
            parent_block_hash=start.parent,
            token_ids=all_ids[:whole_tokens],
            block_size=self._block_tokens,
            lookahead_token_ids=lookahead,
        )
