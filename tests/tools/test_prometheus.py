"""The dashboard and the alerts, with a real Prometheus."""

import asyncio
import itertools
import json
import math
import re
from contextlib import suppress
from pathlib import Path

import aiohttp
import yaml

from tests.support.cluster import GREEDY, call, prompt
from tests.support.commands import Command
from tests.support.deploy_files import DEPLOY, ROOT, output_of
from tests.support.observing import TOKEN_COUNTS, read_records, scrape, token_sums
from tests.support.ports import free_port
from tests.support.waiting import until
from warmroute_router.front.collector import StateCollector

MONITORING = DEPLOY / "monitoring"


def test_the_rules_are_valid_and_a_hit_rate_below_its_prediction_fires(program):
    assert "SUCCESS" in output_of(program("promtool"), "check", "rules", MONITORING / "alerts.yaml")
    assert "SUCCESS" in output_of(program("promtool"), "test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def start_prometheus(program, routers, folder, address):
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    config["global"] |= {"scrape_interval": "500ms"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    targets = [router.running.http_url.removeprefix("http://") for router in routers]
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    flags = f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/data"
    return Command(*flags, f"--web.listen-address={address}", program=[program])


async def keep_busy(routers, usages, stop):
    """Lists and samples, streamed and not, on more prompts than the caches hold."""
    for turn in itertools.count():
        prompts = [prompt(0, 70), prompt(1 + turn % 20, 70)]
        options = {"streamed": turn % 3 > 0, "n": 1 + turn % 2, "max_tokens": 16, **GREEDY}
        usages += [usage for _, usage in await asyncio.gather(*(call(r.client, prompts, **options) for r in routers))]
        if stop.is_set():
            return


async def test_every_dashboard_query_has_data_and_the_token_counts_agree(program, cluster, tmp_path):
    def repeat_one_token(core):  # So that n-grams find something to draft.
        core.runner._next_tokens = lambda _, drafts: [5] * (len(drafts) + 1)

    for name in "ab":
        await cluster.add_worker(name, draft="ngram", cache_tokens=512, host_cache_gib=0.1, adjust=repeat_one_token)
    log, address = tmp_path / "usage.jsonl", f"127.0.0.1:{free_port()}"
    routers = [await cluster.add_router(usage_log=str(log)) for _ in range(2)]
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    unanswered = [target["expr"] for panel in panels for target in panel["targets"]]

    async def values_of(query):
        query = query.replace("$job", "warmroute").replace("$__rate_interval", "1m")
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"http://{address}/api/v1/query", params={"query": query}) as response:
                answer = await response.json()
            assert answer["status"] == "success", answer
            return [value for series in answer["data"]["result"] if math.isfinite(value := float(series["value"][1]))]
        return []

    async def are_all_answered():
        while unanswered and await values_of(unanswered[-1]):
            unanswered.pop()
        return not unanswered or load.done()

    async def counters_are_final():
        return [await values_of(f"sum(warmroute_{name}_total)") for name in TOKEN_COUNTS] == [[n] for n in replied]

    with start_prometheus(program("prometheus"), routers, tmp_path, address):
        usages, stop = [], asyncio.Event()
        load = asyncio.create_task(keep_busy(routers, usages, stop))
        with suppress(AssertionError):
            await until(are_all_answered, seconds=60)
        stop.set()
        await load
        assert unanswered == []
        replied = tuple(sum(getattr(usage, name) for usage in usages) for name in TOKEN_COUNTS)
        assert all(replied)
        assert token_sums(await read_records(log, len(usages))) == replied
        await until(counters_are_final)


async def test_the_alerts_and_the_manual_name_the_metrics_that_exist(cluster):
    await cluster.start(1)
    samples = [key if isinstance(key, str) else key[0] for key in await scrape(cluster.routers[0])]
    exported = {re.sub("_(bucket|count|sum)$", "", name) for name in samples}
    declared = StateCollector(cluster.routers[0].running.router).collect()
    exported |= {family.name.removeprefix("warmroute_") for family in declared if family.type == "gauge"}
    assert set(re.findall(r"warmroute_(\w+)", (MONITORING / "alerts.yaml").read_text())) <= exported
    manual = (ROOT / "docs" / "operations.md").read_text().partition("## Metrics")[2].partition("\n## ")[0]
    names = [name for row in re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE) for name in re.findall("`(.+?)`", row)]
    assert set(names) == exported
