"""The hit rule: how many of a prompt's tokens a cache saves.

Engines, the index and routers all call these functions, so a prediction equals the hit. Do not derive any of
this a second time. An entry is named by its *end*, the length in tokens of the prefix that it completes.
"""

from collections.abc import Callable, Sequence

from warmroute_index.layout import CacheGroup, GroupKind, Layout

Holds = Callable[[int, int], bool]
"""Given a group's number and an end, says whether the group has that entry of the prompt."""


def hit_tokens(
    layout: Layout, prompt_tokens: int, holds: Holds, *, unbroken_tokens: int = 0, least_tokens: int = 1
) -> int:
    """The largest aligned length that every group can resume from.

    It is at most `prompt_tokens - 1`, since the last token must run to give logits. `unbroken_tokens` is a
    length that full-attention groups are already known to hold, which spares asking `holds` about it.
    The search gives up, with 0, below `least_tokens`.
    """
    # A hybrid may match its dropped unit up to the very last token. A lone group may not.
    drop_reach = prompt_tokens if len(layout.groups) > 1 else prompt_tokens - 1
    hashed_tokens = prompt_tokens - layout.lookahead_tokens
    length = prompt_tokens - 2 if layout.has_pairs else prompt_tokens - 1
    for number, group in enumerate(layout.groups):
        drop = layout.drop_tokens(group)
        reach = min(drop_reach if drop else prompt_tokens - 1, hashed_tokens)
        if group.kind is GroupKind.FULL:
            reach = _chain_tokens(layout, number, reach, holds, unbroken_tokens)
        length = min(length, reach - drop)

    # Full attention accepts every shorter length too. The other groups do not, so the minimum of their own
    # best hits is wrong: each lowers the candidate in turn, until all accept the same one.
    while (length := length - length % layout.alignment_tokens) >= least_tokens:
        lowered = min(_next_candidate(layout, number, length, holds) for number in range(len(layout.groups)))
        if lowered == length:
            return length
        length = lowered
    return 0


def chain_hit_tokens(layout: Layout, prompt_tokens: int, matched_tokens: int) -> int:
    """The hit of a cache that holds the first `matched_tokens` in every group, and nothing after them."""
    return hit_tokens(layout, prompt_tokens, lambda _, end: end <= matched_tokens, unbroken_tokens=matched_tokens)


def extension_hit_tokens(layout: Layout, shared_tokens: int) -> int:
    """The best hit of a prompt that has `shared_tokens` in common with a cached one, and then goes its own way."""
    return chain_hit_tokens(layout, shared_tokens + 1, shared_tokens - layout.lookahead_tokens)


def window_start(group: CacheGroup, position: int) -> int:
    """The first token that an attention group reads for the token at `position`."""
    return 0 if group.window_tokens is None else max(0, position - group.window_tokens + 1)


def resume_ends(layout: Layout, group: CacheGroup, position: int) -> Sequence[int]:
    """The entries that `group` must keep for a later prompt to resume at `position`."""
    if group.kind is GroupKind.RECURRENT:
        return (position,)
    block, last = group.block_tokens, position + layout.drop_tokens(group)
    whole_blocks = range((window_start(group, position) // block + 1) * block, last + 1, block)
    return [*whole_blocks, last] if last % block else whole_blocks


def registration_bound(layout: Layout, group: CacheGroup, computed_tokens: int) -> int:
    """The longest prefix that `group` may offer for reuse once `computed_tokens` have run."""
    if layout.partial_hits:
        return computed_tokens
    aligned = computed_tokens - computed_tokens % layout.scheduler_block_tokens
    return min(aligned + layout.drop_tokens(group), computed_tokens) if aligned else 0


def _chain_tokens(layout: Layout, number: int, reach: int, holds: Holds, unbroken_tokens: int) -> int:
    """Follow whole blocks up to `reach`, then take the furthest partial entry inside the next block."""
    block = layout.groups[number].block_tokens
    end = max(0, min(unbroken_tokens, reach)) // block * block
    while end + block <= reach and holds(number, end + block):
        end += block
    if layout.partial_hits:
        unit = layout.hash_unit_tokens
        for partial_end in range(min(end + block - unit, reach // unit * unit), end, -unit):
            if holds(number, partial_end):
                return partial_end
    return end


def _next_candidate(layout: Layout, number: int, length: int, holds: Holds) -> int:
    """`length` if the group accepts it, else the longest length that does not need the entry it lacks."""
    group = layout.groups[number]
    if group.kind is not GroupKind.FULL:
        for end in reversed(resume_ends(layout, group, length)):
            if not holds(number, end):
                return end - layout.drop_tokens(group) - 1
    return length
