"""Drafting through a live cluster, with real engines."""

import random

import pytest

from scripts.train_draft_head import train_head
from tests.support.cluster import GREEDY
from tests.support.models import write_hybrid
from warmroute.cli.display import show_status

TEXT = random.Random(0).choices(range(2, 2000), k=26)


@pytest.mark.parametrize(
    ("kind", "sizes", "prompt", "hits"),
    [
        ("gemma3_text", {"block_tokens": 4}, TEXT, (24, 24, 24, 20)),
        ("qwen3_next", {"block_tokens": 8, "hash_unit_tokens": 2}, TEXT[:23], (22, 22, 22, 20)),
    ],
)
async def test_each_mode_is_predicted_and_shows_its_acceptance(cluster, tmp_path, capsys, kind, sizes, prompt, hits):
    cluster.model = write_hybrid(tmp_path / "model", kind)
    head = train_head(cluster.model, tmp_path / "head", prompts=[prompt], answer_tokens=10, steps=30)
    modes = {"0": {}, "1": {"draft": "ngram"}, "2": {"draft": head}, "3": {"draft": head, "draft_cache": "drop"}}
    for name, mode in modes.items():
        await cluster.add_worker(name, simulated=False, device="cpu", threads=1, cache_tokens=512, **sizes, **mode)
    client = (await cluster.add_router(policy="round-robin")).client

    outputs = set()
    for expected in ((0, 0, 0, 0), hits, hits):
        for hit in expected:
            generation = await client.generate(prompt, max_tokens=16, **GREEDY)
            (usage,) = generation.usage.prompts
            assert (usage.cached_tokens, usage.predicted_cached_tokens) == (hit, hit)
            outputs.add(tuple(generation.choices[0].token_ids))
    assert len(outputs) == 1

    status = await client.status()
    off, ngram, *heads = (worker.draft for worker in status.workers)
    assert (off, ngram.method, [draft.cache_mode for draft in heads]) == (None, "ngram", ["lookahead", "drop"])
    for draft in heads:
        assert 0 < draft.acceptance_rate == draft.accepted_tokens / draft.drafted_tokens < 1
        assert draft.acceptance_per_position == sorted(draft.acceptance_per_position, reverse=True)
        assert draft.mean_acceptance_length == pytest.approx(1 + sum(draft.acceptance_per_position))
    show_status(status)
    assert f"{heads[1].acceptance_rate:.0%}" in capsys.readouterr().out.split("eagle, drop")[1]
