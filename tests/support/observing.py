"""Reads what a router tells its operators."""

import json

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import until

TOKEN_COUNTS = ("prompt_tokens", "cached_tokens", "completion_tokens")


class Samples(dict):
    """By name without `warmroute_`, or by that and the labels' values."""

    @property
    def token_sums(self):
        return tuple(self[f"{name}_total"] for name in TOKEN_COUNTS)


async def scrape(router):
    async with aiohttp.request("GET", f"{router.running.http_url}/metrics") as response:
        return parse_samples(await response.text())


def parse_samples(text):
    families = text_string_to_metric_families(text)
    samples = Samples()
    for sample in (sample for family in families for sample in family.samples):
        name = sample.name.removeprefix("warmroute_")
        samples[(name, *sample.labels.values()) if sample.labels else name] = sample.value
    return samples


async def read_records(path, count):
    """A record is written just after its reply has been sent."""
    await until(lambda: path.exists() and path.read_text().count("\n") >= count)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(records) == count
    return records


def token_sums(records):
    return tuple(sum(record[name] or 0 for record in records) for name in TOKEN_COUNTS)
