"""Real engines' hits from host memory, from the disk after a restart and from a peer, through a router."""

import random

import pytest

from tests.support.cluster import GREEDY
from tests.support.models import write_adapter, write_checkpoint, write_hybrid
from tests.support.smol import SMOL
from tests.support.waiting import until
from tests.workers.engine.heads import PlainHead
from warmroute_workers.core.speed_meter import StepWork

PROMPT_TOKENS = 79
CACHE_TOKENS = 96
ENGINE = {"simulated": False, "device": "cpu", "threads": 1}


def text(seed):
    return random.Random(seed).choices(range(2, 2000), k=PROMPT_TOKENS)


async def ask(client, token_ids, max_tokens=4, **options):
    """Returns the cached and the loaded tokens, and the start of the output."""
    generation = await client.generate(token_ids, max_tokens=max_tokens, logprobs=0, **GREEDY, **options)
    (usage,), (choice,) = generation.usage.prompts, generation.choices
    assert usage.predicted_cached_tokens == usage.cached_tokens
    logprobs = [entry.logprob for entry in choice.logprobs[:4]]
    return usage.cached_tokens, usage.loaded_tokens, choice.token_ids[:4], pytest.approx(logprobs, abs=1e-3)


async def evict(cluster, name):
    def evict_all():
        for block in list(pool._idle):
            pool.evict(block)

    worker = cluster.workers[name]
    pool = worker.core.cache.pool
    worker.running.thread._inbox.put(evict_all)
    await until(lambda: not cluster.routers[0].workers[name].kv_used_tokens)
    await worker.running.service.publisher.settled()


async def restart(cluster, name, **engine):
    await cluster.workers.pop(name).stop()
    await until(lambda: not cluster.routers[0].workers)
    worker = await cluster.add_worker(name, **engine)
    await worker.running.service.publisher.settled()


def write_head(folder, **settings):
    PlainHead(**settings).write(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("kind", "settings", "hit"),
    [
        ("smol", {}, 64),
        ("gemma3_text", {"block_tokens": 4}, 76),
        ("qwen3_next", {"block_tokens": 8, "hash_unit_tokens": 2}, 78),
        ("gemma3_text", {"block_tokens": 4, "draft_cache": "lookahead"}, 76),
        ("qwen3_next", {"block_tokens": 8, "hash_unit_tokens": 2, "draft_cache": "drop"}, 76),
        ("llama", {"dtype": "bfloat16", "adapters": "x"}, 64),
    ],
)
async def test_each_source_gives_the_predicted_hit_and_the_same_output(cluster, tmp_path, kind, settings, hit):
    write = write_checkpoint if kind == "llama" else write_hybrid
    cluster.model = SMOL if kind == "smol" else write(tmp_path / "model", kind)
    engine = ENGINE | settings
    options = {"cache_salt": "salt"}
    if "draft_cache" in settings:
        engine["draft"] = write_head(tmp_path / "head", kv_heads=4)
    if "adapters" in settings:
        engine["adapters"] = (("x", write_adapter(tmp_path / "x", cluster.model, strength=0.3)),)
        options["model"] = "x"
    tiers = {"cache_tokens": CACHE_TOKENS, "host_cache_gib": 0.1, "disk_cache": str(tmp_path / "kv")}
    client = await cluster.start(1, **engine, **tiers)

    assert (await ask(client, text(0), **options))[:2] == (0, 0)
    _, _, *output = await ask(client, text(0), **options)
    expected = (hit, hit, output[0], output[1].expected)
    await ask(client, text(1))
    await evict(cluster, "worker-0")
    assert await ask(client, text(0), **options) == expected

    await restart(cluster, "worker-0", **engine, **tiers)
    assert await ask(client, text(0), **options) == expected

    # This much output does not fit the holder. A prompt this short is worth a pull only where prefill is slow.
    await cluster.add_worker("puller", **engine, cache_tokens=2 * CACHE_TOKENS, adjust=report_slow_prefill)
    assert await ask(client, text(0), CACHE_TOKENS - PROMPT_TOKENS + 1, **options) == expected
    assert (await ask(client, text(0), **options | {"cache_salt": "another"}))[:2] == (0, 0)
    await cluster.until_idle()


def report_slow_prefill(core):
    for _ in range(2):  # One slow step would be taken for a freeze.
        core._meter.record(StepWork(1, 100, 5000, 0), 10)


@pytest.mark.parametrize("change", ["nothing", "dtype", "weights", "one weight", "head"])
async def test_the_disk_is_a_miss_for_an_engine_that_would_compute_other_bytes(cluster, tmp_path, change):
    cluster.model = write_checkpoint(tmp_path / "model")
    engine = {**ENGINE, "dtype": "float16", "draft": write_head(tmp_path / "head"), "disk_cache": str(tmp_path / "kv")}
    client = await cluster.start(1, **engine, cache_tokens=CACHE_TOKENS)
    await ask(client, text(0))
    if change == "dtype":
        engine["dtype"] = "bfloat16"
    elif change == "weights":
        write_checkpoint(tmp_path / "model", embedding_scale=2)
    elif change == "one weight":
        weights = tmp_path / "model" / "model.safetensors"
        content = bytearray(weights.read_bytes())
        content[len(content) // 1024 * 500 + 300] ^= 1  # Between two samples of the model's digest.
        weights.write_bytes(content)
    elif change == "head":
        head = PlainHead()
        head.tensors["fc.weight"] *= 2
        head.write(tmp_path / "head")
    await restart(cluster, "worker-0", **engine, cache_tokens=CACHE_TOKENS)
    assert (await ask(client, text(0)))[0] == (64 if change == "nothing" else 0)
