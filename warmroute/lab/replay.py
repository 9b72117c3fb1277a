"""Sends a trace to an OpenAI endpoint, each request at its own time, whether or not earlier ones have ended."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from warmroute.lab.results import Outcome
from warmroute.lab.trace import TracedRequest
from warmroute_proto.errors import one_line
from warmroute_servers.usage import ServerUsage

# With its space, each of these is one token in the common vocabularies.
_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what all were when
    we there can an your which their said if do will each about how up out them then she many some so these would
    other into has more her two like him see time
"""
_FIRST_ANSWER_SECONDS = 30.0


class ReplayError(Exception):
    """The endpoint did not serve a request."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    """A server, its /v1, or the whole URL of its completions or chat completions."""
    model: str | None = None
    """None takes the first that the server lists."""
    api_key: str = field(default="", repr=False)
    timeout_seconds: float = 600.0
    """The longest silence within one request."""


@dataclass(frozen=True)
class Replay:
    outcomes: list[Outcome]
    failures: list[str]
    late_seconds: float
    """The most that a request left after its time. If this is large, the load was not the trace's."""


class PromptWriter:
    """Makes up text that shares prefixes as the trace says, with about one token for each word."""

    def __init__(self, block_tokens: int, shrink: int, seed: int) -> None:
        self._block_tokens, self._shrink, self._seed = block_tokens, shrink, seed
        self._vocabulary = _WORDS.split()
        self._words = lru_cache(maxsize=2**14)(self._draw_words)

    def write(self, request: TracedRequest) -> str:
        words: list[str] = []
        for position, prefix in enumerate(request.prefixes):
            words += self._words(position, prefix)
        return " ".join(words[: max(1, request.prompt_tokens // self._shrink)])

    def output_tokens(self, request: TracedRequest) -> int:
        return -(-request.output_tokens // self._shrink)

    def _draw_words(self, position: int, prefix: int) -> list[str]:
        start, end = (-(-block * self._block_tokens // self._shrink) for block in (position, position + 1))
        return random.Random(f"{self._seed} {prefix}").choices(self._vocabulary, k=end - start)


async def replay(
    endpoint: Endpoint, requests: Sequence[TracedRequest], writer: PromptWriter, on_end: Callable[[], None]
) -> Replay:
    """Raises ReplayError if a first, small request fails. Later failures are counted."""
    outcomes: list[Outcome] = []
    failures: list[str] = []

    async def send(request: TracedRequest) -> None:
        try:
            outcomes.append(await caller.complete(writer.write(request), writer.output_tokens(request)))
        except ReplayError as error:
            failures.append(str(error))
        on_end()

    async with aiohttp.ClientSession(
        # A server may close an idle connection just as it is reused, which would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_FIRST_ANSWER_SECONDS, sock_read=endpoint.timeout_seconds),
        headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else None,
        read_bufsize=2**20,
    ) as session:
        caller = _Caller(session, endpoint)
        await caller.try_out()
        started = time.monotonic()
        late_seconds = 0.0
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                await asyncio.sleep(started + request.arrival_seconds - time.monotonic())
                late_seconds = max(late_seconds, time.monotonic() - started - request.arrival_seconds)
                tasks.create_task(send(request))
    return Replay(outcomes, failures, late_seconds)


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def has_token(self) -> bool:
        """A chat's first chunk may only name the role."""
        said = self.delta and any(value for name, value in self.delta.items() if name != "role")
        return bool(self.text is not None or said or self.finish_reason)


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: ServerUsage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Caller:
    def __init__(self, session: aiohttp.ClientSession, endpoint: Endpoint) -> None:
        self._session = session
        url = endpoint.url.rstrip("/")
        self._is_chat = url.endswith("/chat/completions")
        self._base = url.removesuffix("/completions").removesuffix("/chat") if urlsplit(url).path else f"{url}/v1"
        self._fields: dict[str, Any] = {
            "model": endpoint.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "ignore_eos": True,
        }

    async def try_out(self) -> None:
        try:
            async with asyncio.timeout(_FIRST_ANSWER_SECONDS):
                self._fields["model"] = self._fields["model"] or await self._first_model()
                try:
                    await self.complete("Hello", 1)
                except ReplayError as error:
                    if "ignore_eos" not in str(error):
                        raise
                    del self._fields["ignore_eos"]  # It is vLLM's, not OpenAI's. Outputs may then end early.
                    await self.complete("Hello", 1)
        except TimeoutError:
            raise ReplayError(f"{self._base}: no answer in {_FIRST_ANSWER_SECONDS:.0f} s") from None

    async def complete(self, text: str, max_tokens: int) -> Outcome:
        url = f"{self._base}{'/chat' * self._is_chat}/completions"
        prompt = {"messages": [{"role": "user", "content": text}]} if self._is_chat else {"prompt": text}
        body = {**self._fields, **prompt, "max_tokens": max_tokens}
        token_times = []
        usage = ServerUsage()
        has_finished = False
        started = time.monotonic()
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                async for event in _events(response):
                    usage = event.usage or usage
                    if event.choices and event.choices[0].has_token:
                        token_times.append(time.monotonic())
                        has_finished = has_finished or bool(event.choices[0].finish_reason)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ReplayError(f"{url}: {one_line(error)}") from None
        if not has_finished:
            raise ReplayError(f"{url}: the reply is no stream of events that ends with a finish_reason")
        prompt_tokens = usage.all_prompt_tokens or text.count(" ") + 1
        output_tokens = len(token_times) if usage.completion_tokens is None else usage.completion_tokens
        first, last = token_times[0], token_times[-1]
        return Outcome(first - started, last - first, prompt_tokens, output_tokens, usage.cached_tokens)

    async def _first_model(self) -> str:
        url = f"{self._base}/models"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                await _check_status(response)
                return msgspec.json.decode(await response.read(), type=_Models).data[0].id
        except aiohttp.ClientError as error:
            raise ReplayError(f"{url}: {one_line(error)}") from None
        except (ValueError, IndexError) as error:
            raise ReplayError(f"{url} names no model ({one_line(error)}); check --url, or give --model") from None


async def _events(response: aiohttp.ClientResponse) -> AsyncIterator[_Event]:
    await _check_status(response)
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if line.startswith(b"data:") and data != b"[DONE]":
            event = msgspec.json.decode(data, type=_Event)
            if event.error:
                raise ValueError(f"the stream ended with an error: {event.error!r:.300}")
            yield event


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 401:
        raise ReplayError(f"{response.url}: status 401: give a valid key with --api-key")
    if response.status != 200:
        raise ValueError(f"status {response.status}: {(await response.content.read(300)).decode(errors='replace')}")
