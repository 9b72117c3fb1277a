from types import SimpleNamespace

import pytest

from warmroute_proto.link.jobs import Sampling
from warmroute_proto.link.sse import frame_events
from warmroute_proto.replies import Choice
from warmroute_router.apis.bodies import CompletionBody, StreamOptions
from warmroute_router.apis.shapes import ChatShape, CompletionShape
from warmroute_router.request import Prompt


@pytest.mark.parametrize("kind", [ChatShape, CompletionShape])
@pytest.mark.parametrize("streams_usage", [False, True])
def test_the_short_way_for_plain_text_gives_the_bytes_of_the_long_one(kind, streams_usage):
    body = CompletionBody(prompt="", stream_options=StreamOptions(streams_usage))
    running = SimpleNamespace(prompt=Prompt(b"", Sampling(1)), server_logprobs=b"")
    shape = kind("100%b", body, [running] * 2)
    piece = Choice(3, 1, 'a "%d"\n한', [5], None, [], "", [])
    assert shape.frame(piece) == frame_events(shape.events([piece], None))
