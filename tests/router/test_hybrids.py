"""Routing on hybrid layouts, with simulated workers."""

import pytest

from tests.support.cluster import GREEDY, prompt
from tests.support.models import write_description

MODELS = {
    "sliding window": {"model_type": "gpt_oss", "num_hidden_layers": 2, "sliding_window": 32},
    "recurrent state": {"model_type": "qwen3_next", "num_hidden_layers": 4},
}
REASONING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>Let me think about this at some length.\n{% endif %}"
)


@pytest.fixture(params=MODELS)
def kept(request, cluster, tmp_path):
    """Gives the cluster a hybrid model, and names what that must keep."""
    cluster.model = write_description(tmp_path, **MODELS[request.param])
    (tmp_path / "chat_template.jinja").write_text(REASONING_TEMPLATE)
    return request.param


async def usage_of(client, content):
    (usage,) = (await client.generate([content], max_tokens=2, **GREEDY)).usage.prompts
    assert usage.predicted_cached_tokens == usage.cached_tokens
    return usage.worker, usage.cached_tokens


async def test_a_shorter_true_hit_beats_a_longer_full_attention_match(cluster, kept):
    await cluster.start(2)
    in_turn = (await cluster.add_router(policy="round-robin")).client
    await usage_of(in_turn, prompt(0, 900))
    await usage_of(in_turn, prompt(0, 70))

    client, query = cluster.routers[0].client, prompt(0, 600) + prompt(1, 20)
    longer, shorter = (await client.explain([query])).prompts[0].workers
    assert [(match.matched_tokens, match.predicted_cached_tokens) for match in (longer, shorter)] == [
        (592, 0),
        (64, 64),
    ]
    assert f"no {kept} to resume from" in longer.reason
    assert await usage_of(client, query) == ("worker-1", 64)


async def test_a_shared_system_prompt_hits_by_its_third_use_among_many_workers(cluster, kept):
    client = await cluster.start(4)
    placed = [await usage_of(client, prompt(0, 200) + prompt(user, 100)) for user in (1, 2, 3)]
    assert placed == [("worker-0", 0), ("worker-0", 0), ("worker-0", 192)]


@pytest.mark.parametrize("kept", ["recurrent state"], indirect=True)
async def test_a_system_prompt_that_is_shorter_than_a_block_does_too(cluster, kept):
    client = await cluster.start(4, block_tokens=1536, hash_unit_tokens=32)
    placed = [await usage_of(client, prompt(0, 200) + prompt(user, 100)) for user in (1, 2, 3)]
    assert placed == [("worker-0", 0), ("worker-0", 0), ("worker-0", 192)]
    status = cluster.routers[0].workers["worker-0"]
    assert (status.cache_groups, status.block_size, status.hit_step_tokens) == (["full", "recurrent"], 1536, 32)


async def test_the_prompts_of_one_request_compute_their_shared_prefix_once(cluster, kept):
    client = await cluster.start(1)
    usage = (await client.generate([prompt(0, 200) + prompt(user, 100) for user in range(4)], max_tokens=2)).usage
    assert sorted((p.cached_tokens, p.predicted_cached_tokens) for p in usage.prompts) == [(0, 0), *[(192, 192)] * 3]


async def test_a_chat_hits_up_to_its_generation_prompt_when_the_template_rewrites_that(cluster, kept):
    client = await cluster.start(2, block_tokens=4)
    question = [{"role": "user", "content": "x" * 97}]  # With its role and two special tokens: 104.
    worker, _ = await usage_of(client, {"messages": question})
    turn = [*question, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    assert await usage_of(client, {"messages": turn}) == (worker, 104)


async def test_workers_with_and_without_resume_points_share_one_lookup(cluster, tmp_path):
    cluster.model = write_description(tmp_path, model_type="mistral", num_hidden_layers=2, sliding_window=32)
    await cluster.add_worker("window")
    await cluster.add_worker("drop", draft="head", draft_cache="drop")
    await cluster.add_worker("lookahead", draft="head")
    client = (await cluster.add_router(policy="round-robin")).client
    placed = [await usage_of(client, prompt(0, 96) + prompt(1, 2)[: turn // 3]) for turn in range(6)]
    assert dict(placed[3:]) == {"window": 96, "drop": 80, "lookahead": 80}
