"""Against the OpenAI SDK's reader of server-sent events, and Python's of JSON."""

import json

from openai._streaming import SSEDecoder

from tests.support.fuzzing import any_text, in_pieces, spoilt
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_router.output.streams.chat import ChatStream
from warmroute_router.request import Relaying

LINES = [
    "",
    "",
    "",
    ": note",
    ":",
    "event: a",
    "id: 1",
    "data",
    "data:",
    "data: ",
    "data:1",
    'data: {"a": 1}',
    "datas: 2",
]
LINE_ENDS = ["\n", "\r\n", "\r"]


def check_events(rng):
    ends = rng.choice([["\n"], ["\r\n"], LINE_ENDS])
    lines = [rng.choice([*LINES, f"data: {any_text(rng)}"]) + rng.choice(ends) for _ in range(rng.randrange(20))]
    stream = spoilt(rng, "".join(lines).encode(), [b"\r", b"\n", b":", b"data:", b" "])
    stream = stream.decode(errors="replace").encode()
    splitter = EventSplitter()
    events = [event for piece in in_pieces(rng, stream) for event in splitter.push(piece)]

    expected = data_of(stream)
    assert [data for event in events if (data := split_event(event)[1])] == expected, stream
    assert data_of(b"".join(event + b"\n\n" for event in events)) == expected, stream
    rewritten = [b"%bdata: %b\n\n" % (head, data) for head, data in map(split_event, events) if data]
    assert data_of(b"".join(rewritten)) == expected, stream


def data_of(stream):
    """We join lines by a space, and drop the space around them."""
    events = SSEDecoder().iter_bytes(iter([stream]))
    joined = [b" ".join(filter(None, map(bytes.strip, event.data.encode().split(b"\n")))) for event in events]
    return list(filter(None, joined))


def check_hidden_fields(rng):
    """The ids and the running usage that only we asked for are cut out of a chat's bytes."""
    stream = ChatStream(Relaying("chat", is_streamed=True, hides_ids=True, hides_running_usage=True))
    logprobs = rng.choice([None, {"content": [{"token": any_text(rng), "bytes": [1, 2], "top_logprobs": []}]}])
    token_ids = [rng.randrange(2**32) for _ in range(rng.randrange(4))]
    choice = {"index": 0, "delta": {"content": "a" + any_text(rng)}, "logprobs": logprobs}
    usage = rng.choice([{}, {"usage": {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0}}}])
    head = {"id": any_text(rng), "model": any_text(rng)}
    chunk = {**head, "choices": [{**choice, "token_ids": token_ids}], **usage}

    sent = stream.take(b"data: " + json.dumps(chunk, separators=(",", ":"), ensure_ascii=rng.random() < 0.5).encode())
    assert json.loads(sent.removeprefix(b"data: ")) == {**head, "choices": [{**choice, "token_ids": None}]}
    assert list(stream.said.token_ids) == token_ids


def test_event_streams(cases):
    for rng in cases:
        check_events(rng)
        check_hidden_fields(rng)
