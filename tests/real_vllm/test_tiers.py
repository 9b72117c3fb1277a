"""Host memory, a disk and pulls, through `serve` on real vLLM. See tiered.py for what that needs."""

import json
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.real_vllm.scripted import write_tiny_model
from tests.real_vllm.servers import KEY, run_servers
from tests.real_vllm.tiered import tiered_server
from tests.real_vllm.turns import APIS, TEMPLATE, ask, predict, read_status, words
from tests.support.commands import FREE_PORTS, Command
from tests.support.ports import free_port
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(1500)

SMALL_TOKENS = 1024
"""The main cache of the first server. The second's is larger, so a longer prompt can only go there."""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiers")
    model = write_tiny_model(folder / "model", TEMPLATE)
    ports = [free_port(), free_port()]
    small = tiered_server(SMALL_TOKENS, 2 * SMALL_TOKENS, p2p_port=ports[0], disk=folder / "kv")
    large = tiered_server(4 * SMALL_TOKENS, 8 * SMALL_TOKENS, p2p_port=ports[1])
    with run_servers(model, [small, large]) as urls:
        yield model, [{"url": url, "p2p_port": port} for url, port in zip(urls, ports, strict=True)]


@contextmanager
def serving(model, entries, folder):
    (folder / "config.yaml").write_text(yaml.safe_dump({"servers": entries}))
    arguments = ("serve", model, "--config", folder / "config.yaml", *FREE_PORTS)
    with Command(*arguments, env={"WARMROUTE_VLLM_API_KEY": KEY}) as serve:
        router = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]
        block_until(lambda: len(read_status(router)["workers"]) == len(entries))
        yield router


def tokens_from(source, server):
    families = text_string_to_metric_families(urllib.request.urlopen(f"{server['url']}/metrics").read().decode())
    samples = [sample for family in families for sample in family.samples]
    name = "vllm:prompt_tokens_cached_by_source_total"
    return sum(sample.value for sample in samples if sample.name == name and sample.labels["source"] == source)


@pytest.mark.parametrize("api", APIS)
def test_a_salted_prompt_hits_in_host_memory_and_then_on_the_disk(servers, tmp_path, api):
    model, (small, _) = servers
    with serving(model, [small], tmp_path) as router:
        text = words(800)
        cold = ask(router, api, text, cache_salt="tenant")
        assert (cold.cached_tokens, cold.predicted_tokens) == (0, 0)
        for source, fillers in (("host", 1), ("disk", 4)):
            for _ in range(fillers):
                ask(router, api, words(900))
            before = tokens_from(source, small)
            warm = ask(router, api, text, cache_salt="tenant")
            assert warm.cached_tokens == warm.predicted_tokens == cold.prompt_tokens // 32 * 32
            assert warm.text == cold.text
            assert tokens_from(source, small) - before > 600
        stranger = ask(router, api, text, cache_salt="another")
        assert (stranger.cached_tokens, stranger.predicted_tokens) == (0, 0)

        def speeds():
            return [tier["gb_per_second"] for tier in read_status(router)["workers"][0]["tiers"][:2]]

        block_until(lambda: len(speeds()) == 2 and all(speeds()))


@pytest.mark.parametrize("api", APIS)
def test_a_pull_gives_the_same_tokens(servers, tmp_path, api):
    """Each has a new router, which has yet to learn that so small a model computes faster than it pulls."""
    model, (small, large) = servers
    (tmp_path / "alone").mkdir()
    with serving(model, [small, large], tmp_path) as router, serving(model, [small], tmp_path / "alone") as alone:
        start = words(900)
        text = start + words(300)
        ask(alone, api, start)
        block_until(lambda: predict(router, api, text) >= 864)
        before = tokens_from("p2p", large)
        pulled = ask(router, api, text)
        assert pulled.worker == urlsplit(large["url"]).netloc
        assert pulled.cached_tokens == pulled.predicted_tokens == tokens_from("p2p", large) - before >= 864
        assert pulled.text == ask(router, api, text, cache_salt="cold").text


def test_a_peer_whose_host_is_spelt_otherwise_costs_only_time(servers, tmp_path):
    """It goes last, since vLLM's link to that peer never recovers."""
    model, (small, large) = servers
    misspelt = {**small, "url": small["url"].replace("127.0.0.1", "localhost")}
    (tmp_path / "alone").mkdir()
    with serving(model, [misspelt, large], tmp_path) as router, serving(model, [small], tmp_path / "alone") as alone:
        start = words(900)
        text = start + words(300)
        ask(alone, "responses", start)
        block_until(lambda: predict(router, "responses", text) >= 864)
        served = ask(router, "responses", text, stream=True)
        assert (served.cached_tokens, served.predicted_tokens) == (0, 0)
        assert "must spell its host" in json.dumps(read_status(router))
