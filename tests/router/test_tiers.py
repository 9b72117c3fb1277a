"""What callers and operators see of tiers and pulls."""

import aiohttp
import pytest

from tests.support.cluster import prompt
from tests.support.waiting import until
from warmroute.cli import display
from warmroute_proto.link.jobs import Speeds

SLOW = Speeds(prefill_token_seconds=2e-4)
"""Slow enough for a pull to be worth its start."""


async def test_a_host_hit_shows_in_explain_the_reply_status_and_the_metrics(cluster, capsys):
    client = await cluster.start(1, cache_tokens=512, host_cache_gib=1)
    for label in (0, 1):
        await client.generate([prompt(label, 500)], max_tokens=1)

    explanation = await client.explain([prompt(0, 500)], max_tokens=1)
    (match,) = explanation.prompts[0].workers
    assert (match.predicted_cached_tokens, match.host_tokens, match.pull_from) == (496, 496, "")
    assert match.price.load_seconds > 0
    display.show_explanation(explanation)
    assert "It would load 496 tokens from host memory" in capsys.readouterr().out

    (used,) = (await client.generate([prompt(0, 500)], max_tokens=1)).usage.prompts
    assert (used.predicted_cached_tokens, used.cached_tokens, used.loaded_tokens) == (496, 496, 496)

    (router,) = cluster.routers
    await until(lambda: router.workers["worker-0"].tiers[0].loaded_tokens == 496)
    status = await client.status()
    host, peer = status.workers[0].tiers
    assert (host.name, host.capacity_tokens, peer.name, peer.capacity_tokens) == ("host", 8192, "peer", None)
    assert host.gb_per_second == pytest.approx(host.tokens_per_second * 2**17 / 1e9)
    display.show_status(status)
    assert "8,192" in capsys.readouterr().out
    async with aiohttp.request("GET", f"{router.running.http_url}/metrics") as reply:
        assert 'warmroute_worker_tier_loaded_tokens_total{tier="host",worker="worker-0"} 496.0' in await reply.text()


@pytest.mark.parametrize(("pulls", "tokens"), [(True, 496), (False, 0)])
async def test_a_prompt_that_has_outgrown_its_worker_takes_its_cache_along(cluster, pulls, tokens):
    await cluster.add_worker("small", cache_tokens=512, speeds=SLOW)
    client = (await cluster.add_router(pulls=pulls)).client
    await client.generate([prompt(0, 500)], max_tokens=1)
    await cluster.add_worker("large", speeds=SLOW)

    explanation = await client.explain([prompt(0, 900)], max_tokens=1)
    match = next(match for match in explanation.prompts[0].workers if match.worker == "large")
    assert (match.pulled_tokens, match.pull_from) == (tokens, "small" * pulls)
    (used,) = (await client.generate([prompt(0, 900)], max_tokens=1)).usage.prompts
    assert (used.predicted_cached_tokens, used.cached_tokens, used.loaded_tokens) == (tokens, tokens, tokens)
    await cluster.until_idle()
