"""Decides which windows, states and partial entries outlive a sequence.

Full attention keeps every whole block. The rest is costly, and is kept only at the *resume positions* from which a
later prompt is likely to start:

- for a repeat of the prompt, and for an extension of it;
- before a chat's generation prompt, since reasoning templates rewrite what follows it;
- where the prompt parts from what full attention holds, or from a prompt that waits for it;
- after the last computed token: for the next turn, or for the sequence itself after preemption.

A sequence may stop at any step. So it holds on to what its *latest* possible position needs, and lets go of all
before that. Its pinned windows and states therefore do not grow with its length.
"""

from bisect import bisect_left

from warmroute_index.hit_rule import chain_hit_tokens, extension_hit_tokens, hit_tokens, registration_bound, resume_ends
from warmroute_index.layout import GroupKind, Layout
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.catalog import Catalog
from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.sequence import Chunk, Sequence


class Retention:
    def __init__(self, layout: Layout, budget: Budget, catalog: Catalog) -> None:
        self._layout = layout
        self._block_pages = budget.block_pages
        self._catalog = catalog
        self._pool = catalog.pool
        self._recurrent = [number for number, group in enumerate(layout.groups) if group.kind is GroupKind.RECURRENT]

    def begin(self, sequence: Sequence, hit: int) -> None:
        layout, prompt_tokens = self._layout, sequence.prompt_tokens
        sequence.admitted_hit = sequence.latest_position = hit
        sequence.resume_positions = {
            hit,
            chain_hit_tokens(layout, prompt_tokens, prompt_tokens),
            extension_hit_tokens(layout, prompt_tokens),
            extension_hit_tokens(layout, sequence.generation_prompt_at),
            chain_hit_tokens(layout, sequence.hit_rule_tokens, self._catalog.matched_tokens(sequence, hit)),
        }

    def keep_parting(self, ahead: Sequence, follower: Sequence) -> None:
        """Make a running sequence keep the place where a waiting one parts from it, unless it is past that."""
        one, other = ahead.digests, follower.digests
        first, units = ahead.latest_position // self._layout.hash_unit_tokens, min(len(one), len(other))
        if first < units and one[first] == other[first]:
            shared_units = bisect_left(range(units), True, first, key=lambda at: one[at] != other[at])
            shared_tokens = shared_units * self._layout.hash_unit_tokens
            position = chain_hit_tokens(self._layout, follower.hit_rule_tokens, shared_tokens)
            if position > ahead.latest_position:
                ahead.resume_positions.add(position)

    def plan_saves(self, chunk: Chunk) -> tuple[tuple[int, Block], ...]:
        """Set aside blocks for the states that the chunk should save, as far as there is room."""
        if not self._recurrent:
            return ()
        sequence, alignment = chunk.sequence, self._layout.alignment_tokens
        last = chunk.end + len(chunk.drafts)
        if last // alignment == chunk.start // alignment:
            return ()
        # Any position from here on may turn out to be the latest, depending on how many drafts are accepted.
        latest = range(self._latest_position(sequence, chunk.end), last + 1, alignment)
        saves = []
        for position in sorted(p for p in sequence.resume_positions.union(latest) if chunk.start < p <= last):
            if sum(self._block_pages[number] for number in self._recurrent) > self._pool.available_pages:
                break
            states = {number: self._pool.allocate(self._block_pages[number]) for number in self._recurrent}
            sequence.saved_states[position] = states
            saves += [(position, state) for state in states.values()]
        return tuple(saves)

    def advance(self, sequence: Sequence) -> None:
        """Offer the resume positions that have been reached, and let go of states that no position needs."""
        computed_tokens = sequence.computed_tokens
        before, latest = sequence.latest_position, self._latest_position(sequence, computed_tokens)
        sequence.latest_position = max(before, latest)
        for position in sorted(sequence.resume_positions):
            if before < position <= latest:
                self._offer(sequence, position)
        for position in list(sequence.saved_states):
            if not latest <= position <= computed_tokens:  # Past the end lie the states of rejected drafts.
                for state in sequence.saved_states.pop(position).values():
                    self._pool.release(state)

    def end(self, sequence: Sequence) -> list[tuple[int, Block]]:
        """Offer the latest position. Returns pinned blocks with their ends, for the caller to release.

        They include all that the resume positions need, which thus counts as used as recently as the rest.
        """
        if sequence.latest_position > sequence.admitted_hit:
            self._offer(sequence, sequence.latest_position)
        pinned = [(end, state) for end, states in sequence.saved_states.items() for state in states.values()]
        for position in sequence.resume_positions:
            if 0 < position <= sequence.latest_position:
                for number, end in self._sparse_entries(position):
                    if end <= len(sequence.digests) * self._layout.hash_unit_tokens and (
                        block := self._catalog.find(sequence, number, end)
                    ):
                        self._pool.pin(block)
                        pinned.append((end, block))
        sequence.saved_states, sequence.resume_positions = {}, set()
        sequence.admitted_hit = sequence.latest_position = 0
        return pinned

    def _latest_position(self, sequence: Sequence, computed_tokens: int) -> int:
        layout = self._layout
        hashed_tokens = len(sequence.digests) * layout.hash_unit_tokens
        bounds = [min(registration_bound(layout, group, computed_tokens), hashed_tokens) for group in layout.groups]
        return hit_tokens(
            layout, computed_tokens + 1, lambda number, end: end <= bounds[number], unbroken_tokens=min(bounds)
        )

    def _offer(self, sequence: Sequence, position: int) -> None:
        for number, end in self._sparse_entries(position):
            if number in self._recurrent:
                block = sequence.saved_states.get(position, {}).get(number)
            else:
                block = sequence.block_tables[number][(end - 1) // self._layout.groups[number].block_tokens]
            if block:
                self._catalog.offer(sequence, number, end, block)

    def _sparse_entries(self, position: int) -> list[tuple[int, int]]:
        """The group and end of each entry that `position` needs, apart from full attention's whole blocks."""
        entries = []
        for number, group in enumerate(self._layout.groups):
            ends = resume_ends(self._layout, group, position)
            if group.kind is GroupKind.FULL:
                ends = [end for end in ends[-1:] if end % group.block_tokens]
            entries += [(number, end) for end in ends]
        return entries
