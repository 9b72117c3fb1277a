"""CPU time for a prompt of 8,192 token ids, eight at a time. vllm-router follows KV events here, and has only HTTP."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import grpc
from rig import KEY, verdict

from costs.apis import COMPLETIONS, one_token_body
from costs.model import CONTEXT_TOKENS
from costs.replies import Counts, check
from costs.rounds import Cost, Meter, Round, ratios, take_turns
from costs.stage import BLOCK_TOKENS, Contender, Stage
from warmroute_proto.v1 import router_pb2 as pb

PROMPT_TOKENS = 8192
IN_FLIGHT = 8
STEP_SECONDS = 0.002
_WARM_HTTP_TARGET = 1.0
_WARM_GRPC_TARGET = 1.2
_COLD_TARGET = 1.0
_WARM_REPEATS = 15
_COLD_REPEATS = 5
_EVENT_SECONDS = 0.3
_GENERATE = "/warmroute.v1.Router/Generate"

Send = Callable[[bytes], Awaitable[Counts]]


class Prompts:
    """Warm ones are exact repeats, one for each caller. Cold ones share no block, so each brings 512 new ones."""

    def __init__(self, stage: Stage, *, are_warm: bool) -> None:
        self.are_warm = are_warm
        self._rng = random.Random(0)
        self._token_ids = [stage.settings.texts.token_ids(PROMPT_TOKENS) for _ in range(IN_FLIGHT)]

    def for_round(self, encode: Callable[[list[int]], bytes]) -> list[list[bytes]]:
        """Each caller's requests."""
        if self.are_warm:
            return [[encode(token_ids)] * _WARM_REPEATS for token_ids in self._token_ids]
        return [[encode(self._rng.sample(ids, len(ids))) for _ in range(_COLD_REPEATS)] for ids in self._token_ids]

    def check_counts(self, replies: Sequence[Counts]) -> None:
        check(all(reply.prompt_tokens == PROMPT_TOKENS for reply in replies), "a prompt's length changed on the way")
        cached_share = sum(reply.cached_tokens for reply in replies) / (len(replies) * PROMPT_TOKENS)
        is_right = cached_share > 0.8 if self.are_warm else cached_share == 0
        check(is_right, f"{cached_share:.0%} of the tokens were cached")


async def measure_warm_ids(stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    return await _compare(stage, Prompts(stage, are_warm=True), _WARM_HTTP_TARGET, _WARM_GRPC_TARGET)


async def measure_cold_ids(stage: Stage) -> list[bool]:
    """The first round fills the caches. From then on each new block evicts another."""
    await stage.start_servers(STEP_SECONDS, cache_tokens=CONTEXT_TOKENS + PROMPT_TOKENS)
    return await _compare(stage, Prompts(stage, are_warm=False), _COLD_TARGET, _COLD_TARGET)


def over_http(stage: Stage, contender: Contender, prompts: Prompts) -> Round:
    sends = [partial(stage.caller(contender.url).post, COMPLETIONS) for _ in range(IN_FLIGHT)]
    return partial(_send_round, contender, sends, prompts, _http_body)


async def _compare(stage: Stage, prompts: Prompts, http_target: float, grpc_target: float) -> list[bool]:
    ours = await stage.start_ours()
    peer = await stage.start_peer("kv_aware")
    async with grpc.aio.insecure_channel(ours.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary(_GENERATE, response_deserializer=_grpc_counts)
        generate: Send = partial(call, metadata=(("x-api-key", KEY),))
        rounds: dict[str, Round] = {
            f"{ours.name} over HTTP": over_http(stage, ours, prompts),
            peer.name: over_http(stage, peer, prompts),
            f"{ours.name} over gRPC": partial(_send_round, ours, [generate] * IN_FLIGHT, prompts, _grpc_message),
        }
        by_http, theirs, by_grpc = await take_turns(stage.settings.rounds, rounds, "prompt")
    for contender in (ours, peer):
        await _check_events(stage, contender)
    kind = "warm" if prompts.are_warm else "cold"
    return [
        verdict(f"CPU per {kind} id prompt over HTTP, against vllm-router", ratios(by_http, theirs), http_target),
        verdict(f"CPU per {kind} id prompt over gRPC, against vllm-router", ratios(by_grpc, theirs), grpc_target),
    ]


async def _send_round(
    contender: Contender, sends: Sequence[Send], prompts: Prompts, encode: Callable[[list[int]], bytes]
) -> Cost:
    async def keep_sending(send: Send, requests: list[bytes]) -> list[Counts]:
        return [await send(request) for request in requests]

    requests = prompts.for_round(encode)
    meter = Meter(contender)
    async with meter.whole_work():
        by_caller = await asyncio.gather(*map(keep_sending, sends, requests))
    replies = [reply for each in by_caller for reply in each]
    prompts.check_counts(replies)
    return meter.cost_of_each(len(replies))


async def _check_events(stage: Stage, contender: Contender) -> None:
    """Only by its events can a router know of a prompt that went straight to a server."""
    prompts = [stage.settings.texts.token_ids(128 * BLOCK_TOKENS) for _ in stage.servers]
    salt = {"cache_salt": stage.settings.cache_salt} if contender.is_ours and stage.settings.cache_salt else {}
    for server, prompt in zip(stage.servers, prompts, strict=True):
        await stage.caller(server.url).post(COMPLETIONS, one_token_body(prompt=prompt, **salt))
    await asyncio.sleep(_EVENT_SECONDS)
    caller = stage.caller(contender.url)
    for prompt in reversed(prompts):
        reply = await caller.post(COMPLETIONS, _http_body(prompt))
        check(reply.cached_tokens > reply.prompt_tokens / 2, f"{contender.name} does not follow the servers' events")


def _http_body(token_ids: list[int]) -> bytes:
    return one_token_body(prompt=token_ids)


def _grpc_message(token_ids: list[int]) -> bytes:
    request = pb.GenerateRequest(prompts=[{"token_ids": {"ids": token_ids}}], sampling={"max_tokens": 1})
    return request.SerializeToString()


def _grpc_counts(message: bytes) -> Counts:
    usage = pb.GenerateResponse.FromString(message).usage
    return Counts(usage.prompt_tokens, usage.cached_tokens)
