"""Two routers, a process of mirrors, four stand-in vLLM servers and Redis, with callers on all four APIs."""

import asyncio
import itertools
import json
import random
import re
import string
import sys
from collections import Counter
from contextlib import AsyncExitStack

import aiohttp
from tokenizers import Tokenizer, decoders, models

from tests.faults.cluster import API_KEY, Part
from tests.support.chat import write_chat_model
from tests.support.cluster import QUICK
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.sdk_streams import PATHS, events_of
from tests.support.vllm import StandIn
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_workers.config import EngineConfig

USERS = 24
_PATHS = {**PATHS, "completions": "/v1/completions"}
_NO_FILES = ("refused for lack of open files",)


def write_letter_model(folder):
    """Each token is one character, so text that is tokenized again gives the ids that the model drew."""
    characters = [*"é§", *string.ascii_letters, *string.digits, *string.punctuation, " ", "\n"]
    write_chat_model(folder, vocab_size=len(characters), max_position_embeddings=2048)
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(characters)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    return str(folder)


class ServerPart(Part):
    def __init__(self, model):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        ports = ("--port", port, "--events-port", free_port(), "--replay-port", free_port())
        settings = ("--served-model-name", "m", "--kv-cache-tokens", 8192, "--step-seconds", 0.003)
        program = (sys.executable, "-m", "warmroute.lab.stand_in")
        super().__init__(model, *ports, *settings, program=program, ready="Standing in")

    async def ail(self, **ailment):
        async with aiohttp.request("POST", f"{self.url}/stand_in/ailment", json=ailment, raise_for_status=True):
            pass


class OutsideCluster:
    def __init__(self, folder, servers=4):
        self.model = write_letter_model(folder)
        self.redis = RedisProcess()
        common = (self.model, "--redis", self.redis.url)
        self.servers = [ServerPart(self.model) for _ in range(servers)]
        self.mirrors = Part("worker", *common, "--port", 0, *(f"--server={server.url}" for server in self.servers))
        self.urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
        self.logs = [folder / f"usage-{number}.jsonl" for number in range(2)]
        self.routers = [
            Part("router", *common, "--grpc-port", 0, "--http-port", url.rpartition(":")[2], "--usage-log", log)
            for url, log in zip(self.urls, self.logs, strict=True)
        ]
        self._stack = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            stack.enter_context(self.redis)
            self.http = await stack.enter_async_context(aiohttp.ClientSession(headers={"x-api-key": API_KEY}))
            for part in (*self.servers, self.mirrors, *self.routers):
                stack.callback(part.close)
            engine = EngineConfig(self.model, simulated=True, speeds=QUICK, cache_tokens=65536)
            self.reference = await StandIn(StandInConfig(engine, served_names=("m",), events_port=None)).start()
            stack.push_async_callback(self.reference.stop)
            await asyncio.gather(*(part.start() for part in (*self.servers, *self.routers)))
            await self.mirrors.start()
            await self.until_whole()
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    async def workers(self):
        """As each router sees them."""
        views = []
        for url in self.urls:
            async with self.http.get(f"{url}/status") as reply:
                views += (await reply.json())["workers"]
        return views

    async def until_whole(self):
        async def is_whole():
            await asyncio.sleep(0.1)
            views = await self.workers()
            well = [view for view in views if view["state"] == "serving"]
            watched = [view for view in well if "mirror is away" not in str(view["vllm"]["notes"])]
            return len(watched) == len(self.servers) * len(self.urls)

        await until(is_whole, seconds=90)

    def records(self):
        """Those of the usage logs, rotated or not, and those that went to the error log instead."""
        files = [file for log in self.logs for file in log.parent.glob(f"{log.name}*")]
        lines = [line for file in files for line in file.read_text().splitlines()]
        diverted = [line for router in self.routers for line in re.findall(r" record=(.*)", router.command.stderr)]
        return list(map(json.loads, lines + diverted))


class ChatLoad:
    """Runs while it is entered. Each reply must equal that of a server which nothing disturbs."""

    def __init__(self, cluster, seed):
        self.usages = {}
        """The prompt and output tokens of each reply, by its request's id."""
        self.refused = []
        """The ids of requests that met a router without open files, and were sent again under a new id."""
        self.failures = Counter()
        self._cluster = cluster
        self._seed = seed
        self._ids = itertools.count()
        self._expected = {}
        self._stopping = False

    async def __aenter__(self):
        self._users = [asyncio.create_task(self._use(random.Random(f"{self._seed} {n}"))) for n in range(USERS)]
        return self

    async def __aexit__(self, *_):
        self._stopping = True
        await asyncio.gather(*self._users)

    def has_done(self, requests):
        for user in self._users:
            if user.done():
                user.result()
        return len(self.usages) >= requests

    async def _use(self, rng):
        while not self._stopping:
            api = rng.choice(sorted(_PATHS))
            text = f"{rng.randrange(150)} " + "The tide turns. " * rng.choice([2, 20])
            question = api, text, rng.choice([1, 4, 4, 16])
            if question not in self._expected:
                self._expected[question] = await self._ask(self._cluster.reference.url, *question, False, "")
            is_streamed = rng.random() < 0.7
            for url in rng.sample(self._cluster.urls, 2):
                request_id = str(next(self._ids))
                reply = await self._ask(url, *question, is_streamed, request_id)
                if reply is not _NO_FILES:
                    break
                self.refused.append(request_id)
            if reply != self._expected[question]:
                self.failures[f"{api}: {reply}"] += 1
            self.usages[request_id] = reply[1:]

    async def _ask(self, url, api, text, tokens, is_streamed, request_id):
        """Returns the reply's text and its two counts, or its error."""
        given = text if api == "completions" else [{"role": "user", "content": text}]
        name = {"completions": "prompt", "responses": "input"}.get(api, "messages")
        limit = "max_output_tokens" if api == "responses" else "max_tokens"
        fields = {"model": "m", name: given, limit: tokens, "temperature": 0, "ignore_eos": True, "stream": is_streamed}
        if is_streamed and api in ("chat", "completions"):
            fields["stream_options"] = {"include_usage": True}
        async with self._cluster.http.post(url + _PATHS[api], json=fields, headers={"x-request-id": request_id}) as got:
            body = await got.read()
        if got.status == 429 and b"open files" in body:
            return _NO_FILES
        if got.status != 200 or b'"error":{' in body or b"event: error" in body:
            return (body[-300:].decode(),)
        return _read_stream(events_of(body)) if is_streamed else _read_whole(json.loads(body))


def _read_whole(reply):
    if "choices" in reply:
        (choice,) = reply["choices"]
        text = choice["message"]["content"] if "message" in choice else choice["text"]
    else:
        text = (reply["output"][0] if "output" in reply else reply)["content"][0]["text"]
    return text, *_counts(reply["usage"])


def _read_stream(events):
    text = ""
    for event in events:
        delta = event.get("delta", {})
        text += delta if isinstance(delta, str) else delta.get("text", "")
        for choice in event.get("choices", ()):
            text += choice.get("text") or choice.get("delta", {}).get("content") or ""
    usages = (event.get("usage") or event.get("response", {}).get("usage") for event in reversed(events))
    return text, *_counts(next(filter(None, usages)))


def _counts(usage):
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage["completion_tokens"]
    cached_tokens = (usage.get("cache_read_input_tokens") or 0) + (usage.get("cache_creation_input_tokens") or 0)
    return usage["input_tokens"] + cached_tokens, usage["output_tokens"]
