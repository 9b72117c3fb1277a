"""The hit rule by brute force, and random layouts to try it on."""

import math

from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout


def random_layout(rng):
    groups = []
    for kind in rng.choices(list(GroupKind), k=rng.randint(1, 3)):
        window = rng.randint(2, 14) if kind is GroupKind.SLIDING_WINDOW else None
        groups.append(CacheGroup(kind, rng.choice([2, 4, 4, 6, 8]), window, rng.random() < 0.3))
    unit = rng.choice([2, math.gcd(*(group.block_tokens for group in groups))])
    return Layout(tuple(groups), unit, rng.choice(list(DraftMode)))


def accepts(layout, group, held, prompt_tokens, length):
    """The rule for one group, token by token."""
    block, drop = group.block_tokens, layout.drop_tokens(group)
    cap = prompt_tokens if drop and len(layout.groups) > 1 else prompt_tokens - 1
    held = {end for end in held if end <= cap}
    if group.kind is GroupKind.RECURRENT:
        return length in held
    if group.kind is GroupKind.SLIDING_WINDOW:
        tokens = range(max(0, length - group.window_tokens + 1), length + drop)
        return length + drop <= cap and all((token // block + 1) * block in held for token in tokens)
    reachable = [end for end in held if all(earlier in held for earlier in range(block, end, block))]
    return any(end >= length + drop and (layout.partial_hits or end % block == 0) for end in reachable)


def brute_force_hit(layout, held, prompt_tokens, groups=None):
    """`held` has the ends that each group holds. Only the groups with these numbers are asked, or else all."""
    groups = range(len(layout.groups)) if groups is None else groups
    for length in reversed(range(layout.alignment_tokens, prompt_tokens, layout.alignment_tokens)):
        if all(accepts(layout, layout.groups[number], held[number], prompt_tokens, length) for number in groups):
            return length
    return 0
