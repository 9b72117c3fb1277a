import json
import math
import random
from pathlib import Path

import pytest

from warmroute_index.hashing import chain, packed_encoding
from warmroute_index.hit_rule import chain_hit_tokens, hit_tokens, registration_bound, resume_ends
from warmroute_index.layout import CacheGroup, DraftMode, GroupKind, Layout
from warmroute_proto.token_ids import pack_ids

VECTORS = json.loads(Path(__file__).with_name("hit_vectors.json").read_text())
KINDS = {"full": GroupKind.FULL, "sliding_window": GroupKind.SLIDING_WINDOW, "mamba": GroupKind.RECURRENT}

# The vectors hold vLLM's values. In these two cases it departs from its own rule, and we do not.
BY_THE_RULE = {
    "quirk (drop only): vLLM gives 0 where the rules allow 8": 8,
    "quirk (drop only): vLLM gives 8 where the rules allow 0": 0,
}


def layout_of(case, mode):
    groups = [
        CacheGroup(KINDS[g["kind"]], g["block_size"], g.get("window"), g.get("draft", False)) for g in case["groups"]
    ]
    layout = Layout(tuple(groups), case["hash_block_size"], mode)
    assert layout.alignment_tokens == case["alignment"]
    return layout


@pytest.mark.parametrize("mode", DraftMode)
@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_hit_vectors(case, mode):
    layout = layout_of(case, mode)
    unit = layout.hash_unit_tokens
    donor = list(range(2000))
    prompt = donor[: case["shared_len"]] + [9999] * (case["prompt_len"] - case["shared_len"])
    theirs, ours = (chain(pack_ids(ids), packed_encoding(), unit, layout.lookahead_tokens) for ids in (donor, prompt))
    held = [{theirs[end // unit - 1] for end in group["cached_ends"]} for group in case["groups"]]

    expected = case["expected_hit"][mode]
    if mode is DraftMode.DROP:
        expected = BY_THE_RULE.get(case["name"], expected)
    assert hit_tokens(layout, len(prompt), lambda group, end: ours[end // unit - 1] in held[group]) == expected


@pytest.mark.parametrize("mode", DraftMode)
@pytest.mark.parametrize("case", VECTORS["registration_bounds"], ids=lambda case: case["name"])
def test_registration_vectors(case, mode):
    layout = layout_of(case, mode)
    bounds = [registration_bound(layout, group, case["computed_tokens"]) for group in layout.groups]
    assert bounds == case["expected_bound_per_group"][mode]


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


def test_the_hit_is_the_largest_length_that_every_group_accepts():
    rng = random.Random(1)
    hits = 0
    for _ in range(4000):
        layout, prompt_tokens = random_layout(rng), rng.randint(0, 50)
        ends = range(layout.hash_unit_tokens, 60, layout.hash_unit_tokens)
        held = [{end for end in ends if rng.random() < 0.88} for _ in layout.groups]
        expected = max(
            (
                length
                for length in range(layout.alignment_tokens, prompt_tokens, layout.alignment_tokens)
                if all(accepts(layout, g, h, prompt_tokens, length) for g, h in zip(layout.groups, held, strict=True))
            ),
            default=0,
        )
        assert hit_tokens(layout, prompt_tokens, lambda group, end, held=held: end in held[group]) == expected
        hits += expected > 0
    assert hits > 1500


def test_keeping_the_resume_entries_is_enough_to_resume():
    rng = random.Random(2)
    for _ in range(1000):
        layout = random_layout(rng)
        position = layout.alignment_tokens * rng.randint(1, 5)
        kept = [set(resume_ends(layout, group, position)) for group in layout.groups]
        assert hit_tokens(layout, position + 30, lambda group, end, kept=kept: end in kept[group]) >= position


def test_the_shortcut_for_an_unbroken_chain_changes_nothing():
    rng = random.Random(3)
    for _ in range(1000):
        layout, prompt_tokens = random_layout(rng), rng.randint(0, 50)
        matched = rng.randint(0, 30) * layout.hash_unit_tokens
        expected = hit_tokens(layout, prompt_tokens, lambda _, end, matched=matched: end <= matched)
        assert chain_hit_tokens(layout, prompt_tokens, matched) == expected


def test_a_layout_refuses_a_unit_that_does_not_divide_its_blocks():
    with pytest.raises(ValueError, match="must divide"):
        Layout((CacheGroup(GroupKind.FULL, 6),), 4)
