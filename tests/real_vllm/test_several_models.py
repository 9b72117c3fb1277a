"""A model, its fine-tune, an embedding model and a reranker behind one address. `make test-vllm` runs this."""

import json
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from tests.real_vllm.record_models import BASE, variant
from tests.real_vllm.servers import KEY, Server, find_process, run_servers
from tests.support.commands import FREE_PORTS, Command
from tests.support.smol import SMOL
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(2400)

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
STORY = {"prompt": "The ferry leaves the old harbour every hour. " * 8 + "Who made you?", "max_tokens": 12}
STORY |= {"temperature": 0}


def post(url, path, **fields):
    """The reply, or else its status."""
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    try:
        with urllib.request.urlopen(urllib.request.Request(url + path, json.dumps(fields).encode(), headers)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        return error.code


def story(url, model):
    reply = post(url, "/v1/completions", model=model, **STORY)
    return reply if isinstance(reply, int) else reply["choices"][0]["text"]


def pooling(name, model):
    return Server(("--served-model-name", name, "--max-model-len", 256, "--dtype", "float32"), model=model)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    (folder / "config.yaml").write_text("models:\n  tuned: {aliases: ['claude-*']}\n")
    servers = {"tuned": variant("float32", name="tuned"), "base": variant("float32", name="base", model=BASE)}
    servers |= {"embed": pooling("embed", EMBEDDER), "rerank": pooling("rerank", RERANKER)}
    with run_servers(SMOL, servers.values()) as urls:
        flags = [f"--server={url}" for url in urls] + ["--config", folder / "config.yaml"]
        flags += ["--usage-log", folder / "usage.jsonl", *FREE_PORTS]
        with Command("serve", *flags, env={"WARMROUTE_VLLM_API_KEY": KEY}) as serve:
            serve.url = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]
            serve.urls = dict(zip(servers, urls, strict=True))
            serve.log = folder / "usage.jsonl"
            block_until(lambda: len(models_in_use(serve)) == len(servers), seconds=120)
            yield serve
            print(serve.stderr)


def models_in_use(fleet):
    with urllib.request.urlopen(f"{fleet.url}/status") as reply:
        return sorted(worker["served_as"] for worker in json.load(reply)["workers"])


def test_each_name_gets_its_own_models_text_and_its_own_cache(fleet):
    cold = {name: post(fleet.url, "/v1/completions", model=name, **STORY) for name in ("tuned", "base")}
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in cold.values()] == [0, 0]
    texts = {name: reply["choices"][0]["text"] for name, reply in cold.items()}
    assert texts == {name: story(fleet.urls[name], name) for name in cold}
    assert texts["tuned"] != texts["base"]
    chat = {"messages": [{"role": "user", "content": STORY["prompt"]}], "max_tokens": 4}
    post(fleet.url, "/v1/chat/completions", model="tuned", **chat)
    (warm,) = post(fleet.url, "/v1/messages", model="claude-sonnet-9", **chat)["usage"]["prompts"]
    assert warm["cached_tokens"] == warm["predicted_cached_tokens"] > 0
    assert story(fleet.url, "neither") == 404
    assert "tokenizer" not in fleet.stderr


@pytest.mark.parametrize(
    ("model", "path", "fields"),
    [
        ("embed", "/v1/embeddings", {"input": ["a ferry", "the old harbour " * 60] * 4}),
        ("embed", "/v1/embeddings", {"input": [[5, 6, 7]], "encoding_format": "base64"}),
        ("rerank", "/v1/rerank", {"query": "When?", "documents": ["Every hour.", "Purple."]}),
        ("rerank", "/v2/rerank", {"query": "When?", "documents": ["Every hour.", "Purple."], "top_n": 1}),
        ("rerank", "/score", {"text_1": "When?", "text_2": ["Every hour.", "Purple."]}),
    ],
)
def test_embeddings_and_scores_are_the_servers_own_and_are_billed(fleet, model, path, fields):
    records = len(fleet.log.read_text().splitlines())
    ours, theirs = (post(url, path, model=model, **fields) for url in (fleet.url, fleet.urls[model]))
    assert len(ours.get("data") or ours["results"]) == len(theirs.get("data") or theirs["results"])
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"] > 0
    record = json.loads(block_until(lambda: fleet.log.read_text().splitlines()[records:])[-1])
    assert (record["model"], record["prompt_tokens"]) == (model, theirs["usage"]["prompt_tokens"])
    assert f"{urlsplit(fleet.urls[model]).netloc}: " not in fleet.stderr, "it is said to lack something"


def test_no_name_is_answered_by_another_model_while_a_server_restarts_as_it(fleet):
    texts = {name: story(fleet.url, name) for name in ("tuned", "base")}
    answers = {name: set() for name in texts}
    is_over = threading.Event()

    def keep_asking(name):
        while not is_over.wait(0.5):
            answers[name].add(story(fleet.url, name))

    def restart_as(stack, server):
        process = find_process(fleet.urls["base"])
        process.terminate()
        process.wait(60)
        stack.enter_context(run_servers(SMOL, [replace(server, port=urlsplit(fleet.urls["base"]).port)]))

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        try:
            askers = [threads.submit(keep_asking, name) for name in texts]
            restart_as(stack, variant("float32", name="tuned", model=BASE))
            fleet.wait_for(f"cannot use vLLM at {fleet.urls['base']}")
            restart_as(stack, variant("float32", name="tuned"))
            block_until(lambda: models_in_use(fleet) == ["embed", "rerank", "tuned", "tuned"], seconds=60)
            answers["tuned"].update(threads.map(lambda _: story(fleet.url, "tuned"), range(8)))
        finally:
            is_over.set()
        for asker in askers:
            asker.result()
    assert answers["tuned"] == {texts["tuned"]}
    assert answers["base"] - {texts["base"]} == {503}
