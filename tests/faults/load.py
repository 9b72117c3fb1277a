"""Seeded requests over gRPC and HTTP, each checked against an engine that nothing disturbs."""

import asyncio
import itertools
import json
import random

import aiohttp
import grpc

from tests.faults.cluster import API_KEY
from tests.support.cluster import call, prompt
from tests.support.engines import Driver, make_core
from warmroute import RequestError

USERS = 24


class Load:
    """Runs while it is entered. Unless it `reconnects`, any error is a failure."""

    def __init__(self, cluster, seed, *, reconnects=False):
        self.requests = self.cached_tokens = 0
        self._cluster, self._seed, self._reconnects = cluster, seed, reconnects
        self._core = make_core(prefix_caching=False)
        self._stopping = False

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(headers={"x-api-key": API_KEY})
        self._users = [asyncio.create_task(self._use(random.Random(f"{self._seed} {n}"))) for n in range(USERS)]
        return self

    async def __aexit__(self, *_):
        self._stopping = True
        try:
            await asyncio.gather(*self._users)
        finally:
            for user in self._users:
                user.cancel()
            await self._http.close()

    def has_done(self, requests):
        for user in self._users:
            if user.done():
                user.result()
        return self.requests >= requests

    async def _use(self, rng):
        while not self._stopping:
            prompts = [random_prompt(rng) for _ in range(rng.choice([1, 1, 1, 3]))]
            options = {
                "max_tokens": rng.choice([1, 8, 8, 60]),
                "temperature": rng.choice([0, 1]),
                "seed": rng.randrange(99),
                "n": rng.choice([1, 1, 2]),
            }
            send, streamed = rng.choice([self._over_grpc, self._over_http]), rng.random() < 0.7
            for router in itertools.count(rng.randrange(len(self._cluster.routers))):
                if reply := await send(router % len(self._cluster.routers), prompts, options, streamed):
                    break
                await asyncio.sleep(0.02)
            texts, (prompt_tokens, completion_tokens, cached_tokens) = reply
            assert texts == self._expected_texts(prompts, options)
            assert (prompt_tokens, completion_tokens) == (sum(map(len, prompts)), len(texts) * options["max_tokens"])
            assert 0 <= cached_tokens < prompt_tokens
            self.requests += 1
            self.cached_tokens += cached_tokens

    def _expected_texts(self, prompts, options):
        driver, decode = Driver(self._core), self._core._detokenizers[False]
        results = [driver.submit(token_ids, **options) for token_ids in prompts]
        driver.finish()
        return [decode(result.samples[sample]) for result in results for sample in range(options["n"])]

    async def _over_grpc(self, router, prompts, options, streamed):
        """None if the router could not be reached."""
        try:
            choices, usage = await call(
                self._cluster.clients[router], prompts, streamed=streamed, ignore_eos=True, **options
            )
        except RequestError as error:
            is_ours = "worker" in error.details()
            if self._reconnects and error.code() is grpc.StatusCode.UNAVAILABLE and not is_ours:
                return None
            raise
        return [text for _, text, _ in choices], (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens)

    async def _over_http(self, router, prompts, options, streamed):
        body = {"prompt": prompts, "ignore_eos": True, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
        try:
            reply = await self._http.post(
                f"http://127.0.0.1:{self._cluster.ports[router][1]}/v1/completions", json=body
            )
        except aiohttp.ClientConnectionError:
            if self._reconnects:
                return None
            raise
        async with reply:
            content = await reply.text()
        assert reply.status == 200, content
        events = [line[6:] for line in content.split("\n") if line.startswith("data: {")] if streamed else [content]
        texts = [""] * (len(prompts) * options["n"])
        for event in map(json.loads, events):
            for choice in event["choices"]:
                texts[choice["index"]] += choice["text"]
        usage = event["usage"]
        return texts, (
            usage["prompt_tokens"],
            usage["completion_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
        )


def random_prompt(rng):
    """Their prefixes overflow the caches, so blocks come and go all the time."""
    return prompt(rng.randrange(120), rng.choice([40, 130, 300])) + rng.choices(range(300, 310), k=rng.randint(1, 20))
