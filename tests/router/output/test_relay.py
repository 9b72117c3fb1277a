"""A server's reply, in pieces, on its way through the output of a forwarded request."""

import json
import random
from collections import Counter

import pytest

from tests.support.placements import placement_of
from warmroute_proto.errors import UnavailableError
from warmroute_proto.link.jobs import Delta, Forward, Relayed, Sampling, Update
from warmroute_proto.link.sse import frame_events
from warmroute_proto.token_ids import pack_ids
from warmroute_router.admission import Admission
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.trace import Trace
from warmroute_router.output.delivery import CannotResume
from warmroute_router.output.interface import Accounts
from warmroute_router.output.relay import Relay
from warmroute_router.placement.offers import Offer
from warmroute_router.request import ForwardedPrompt, Prompt, Relaying

FIRST, SECOND = (Offer(worker, 32, 32, None) for worker in placement_of("ab").workers)
CHUNKS = frame_events([b'{"choices": [%d]}' % number for number in range(3)])
USAGE = {"prompt_tokens": 40, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 32}}
ENDING = frame_events([json.dumps({"choices": [], "usage": USAGE}).encode(), b"[DONE]"])


@pytest.fixture
async def relay():
    prompt = Prompt(pack_ids(range(41)), Sampling(16), forward=Forward("/v1/chat/completions", b"{}"))
    accounts = Accounts(Admission(1).admit(), Trace(Metrics(), "", []), Counter())
    relay = Relay(ForwardedPrompt(prompt, False, Relaying(is_streamed=True, hides_usage=True)), accounts)
    relay.begin(0, FIRST)
    return relay


def open_stream(relay, body):
    relay.take(0, Update(0, relayed=Relayed(body, 200, "text/event-stream")))


async def finish(relay):
    assert relay.take(0, Update(0, deltas=(Delta(0, (), "", "stop"),)))
    relay.end(None)
    return b"".join([events async for events in relay.events(lambda _: False)]) + relay.last_events()


@pytest.mark.parametrize("seed", range(5))
async def test_a_stream_passes_and_is_counted_however_it_is_cut(relay, seed):
    open_stream(relay, b"")
    stream = CHUNKS + ENDING
    cuts = sorted(random.Random(seed).sample(range(len(stream)), 20))
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        assert not relay.take(0, Update(0, relayed=Relayed(stream[start:end])))
    assert await finish(relay) == CHUNKS + b"data: [DONE]\n\n"
    usage = relay.close()
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (40, 32, 5)


async def test_another_server_takes_over_until_an_event_is_whole(relay):
    open_stream(relay, CHUNKS[:10])
    assert relay.remainder(0).starts_over
    relay.begin(0, SECOND)
    open_stream(relay, CHUNKS + ENDING)
    assert isinstance(relay.remainder(0), CannotResume)
    assert (await finish(relay)).startswith(CHUNKS)
    assert relay.close().prompts[0].worker == "b"


async def test_a_stream_that_breaks_off_counts_its_events(relay):
    open_stream(relay, CHUNKS + b": a comment\n\n")
    relay.end(UnavailableError("lost"))
    with pytest.raises(UnavailableError):
        relay.last_events()
    usage = relay.close()
    assert (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens) == (41, None, 3)
