import json
import random
from pathlib import Path

import pytest

from tests.index.oracle import brute_force_hit, random_layout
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


def test_the_hit_is_the_largest_length_that_every_group_accepts():
    rng = random.Random(1)
    hits = 0
    for _ in range(4000):
        layout, prompt_tokens = random_layout(rng), rng.randint(0, 50)
        ends = range(layout.hash_unit_tokens, 60, layout.hash_unit_tokens)
        held = [{end for end in ends if rng.random() < 0.88} for _ in layout.groups]
        expected = brute_force_hit(layout, held, prompt_tokens)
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
