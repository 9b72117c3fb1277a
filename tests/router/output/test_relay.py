"""Streams that real vLLM 0.32 sent, on their way through the relay, with their server lost at every event."""

import json
import random

import pytest

from tests.support.cut_streams import CASES, SETUPS, Case, Tape, Trial
from tests.support.sdk_streams import PATHS, assemble, events_of
from warmroute_proto.errors import UnavailableError
from warmroute_proto.link.sse import frame_events
from warmroute_router.output.streams.chat import ChatStream
from warmroute_router.request import Relaying

SCHEMA = {"type": "json_schema", "name": "s", "schema": {}}
IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:image/png;base64,"}]}


def trial(name, setup="hermes"):
    return Trial(Tape.load(setup), name)


class Tampered:
    """Every request gets the answers of a recorded case, as `change` leaves them."""

    def __init__(self, name, change=lambda answer: answer, *, ignores_ids=False):
        self._name = name
        self._change = change
        self._ignores_ids = ignores_ids
        self._first = trial(name).first_answer

    def answer(self, path, body, **_):
        if path.endswith("/render"):
            return Tape.load("hermes").answer(path, CASES[self._name].body)
        if b"kv_transfer_params" in body and not self._ignores_ids:
            return self._change(Tape.load("hermes").answer(path, body))
        return self._change(self._first)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("setup", SETUPS)
async def test_the_official_packages_assemble_the_same_reply_and_usage_wherever_a_stream_is_cut(setup, name):
    await trial(name, setup).check_every_cut()


@pytest.mark.parametrize("api", PATHS)
async def test_a_stream_passes_as_it_came_however_its_bytes_are_cut(api):
    case = trial(f"{api}-calls")
    whole, _ = await case.run()
    rng = random.Random(0)
    assert (await case.run(piece_bytes=lambda: rng.randint(1, 90)))[0] == whole
    sent = events_of(whole)
    (ending,) = [event.get("response", event) for event in sent if event.get("response", event).get("usage")]
    assert ending["usage"].pop("prompts")[0]["worker"] == "a"
    if api != "chat":
        assert sent == events_of(case.first_answer)


async def test_a_caller_sees_no_trace_of_the_ids_and_running_usage_that_only_the_router_asked_for():
    plain, _ = await trial("chat-call-without-text").run()
    assert b'token_ids":[' not in plain
    assert all(choice["delta"] or choice["finish_reason"] for e in events_of(plain) for choice in e["choices"])

    newer = Trial(Tampered("chat-all-details"), "", CASES["chat-call-without-text"], version=(0, 36))
    sent, _ = await newer.run()
    assert newer.first_answer.count(b'"usage"') > 30
    assert [bool(event.get("usage")) for event in events_of(sent)][-2:] == [False, True]
    assert sent.count(b'"usage"') == 1


async def test_a_cached_count_that_came_early_is_billed_and_makes_no_estimate():
    def tell_early(answer):
        return answer.replace(b'"usage":{', b'"usage":{"prompt_tokens_details":{"cached_tokens":64},', 1)

    _, trace = await Trial(Tampered("chat-all-details", tell_early), "chat-all-details").run(6)
    assert (trace.usage.cached_tokens, trace.is_estimate) == (64, False)


@pytest.mark.parametrize("api", PATHS)
async def test_a_tool_call_that_no_server_finishes_is_not_sent_or_billed(api):
    case = trial(f"{api}-calls")
    whole_tokens = (await case.run())[1].usage.completion_tokens
    sent, trace = await case.run(case.event_count - 4, is_rescued=False)
    assert b"4" in sent
    assert b"north" not in sent
    assert b"call_id" not in sent
    assert b"tool_use" not in sent
    assert b'"tool_calls"' not in sent
    assert 30 < trace.usage.completion_tokens < whole_tokens - 30
    assert trace.usage.prompt_tokens > 100
    assert trace.is_estimate


@pytest.mark.parametrize("api", PATHS)
async def test_a_server_that_starts_afresh_is_found_out(api):
    with pytest.raises(UnavailableError, match="began the reply afresh"):
        await Trial(Tampered(f"{api}-text", ignores_ids=True), f"{api}-text").run(8)


@pytest.mark.parametrize(
    ("api", "extra", "cause"),
    [
        ("chat", {"seed": 1, "temperature": 0.5}, "a seed"),
        ("chat", {"frequency_penalty": 0.5}, "penalties"),
        ("chat", {"n": 2}, "several choices"),
        ("chat", {"response_format": {"type": "json_object"}}, "enforced output"),
        ("chat", {"tool_choice": "required"}, "a forced tool call"),
        ("chat", {"echo": True}, "echo"),
        ("chat", {"stop": ["END OF LIST"], "include_stop_str_in_output": True}, "include_stop_str_in_output"),
        ("chat", {"bad_words": ["a b"]}, "bad_words"),
        ("chat", {"repetition_detection": {"min_count": 2}}, "repetition_detection"),
        ("chat", {"thinking_token_budget": 0}, "thinking_token_budget"),
        ("responses", {"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        ("chat", {"include_reasoning": False}, "hidden reasoning"),
        ("responses", {"text": {"format": SCHEMA}}, "enforced output"),
        ("responses", {"input": [IMAGE]}, "images"),
        ("messages", {"output_config": {"format": SCHEMA}}, "enforced output"),
        ("messages", {"tool_choice": {"type": "any"}}, "a forced tool call"),
    ],
)
async def test_what_cannot_go_on_exactly_ends_in_an_error_unless_no_text_was_sent(api, extra, cause):
    case = Trial(Tampered(f"{api}-text"), "", Case(api, "", extra=extra))
    with pytest.raises(UnavailableError, match=cause):
        await case.run(8)
    if "n" not in extra:
        assert case.comparable(assemble(api, (await case.run(1))[0])) == case.comparable(
            assemble(api, (await case.run())[0])
        )


async def test_one_choices_tool_call_holds_back_no_other_choice():
    def chunk(index, delta, finish_reason=b"null"):
        return b'{"choices":[{"index":%d,"delta":%b,"finish_reason":%b}]}' % (index, delta, finish_reason)

    call = chunk(0, b'{"tool_calls":[{"index":0}]}')
    text = chunk(1, b'{"content":"a"}')
    ends = [chunk(0, b"{}", b'"tool_calls"'), chunk(1, b"{}", b'"stop"'), b"[DONE]"]
    server = Tampered("chat-text", lambda _: frame_events([call, text, *ends]))
    sent, _ = await Trial(server, "", Case("chat", "", extra={"n": 2}), cached_tokens=0).run()
    assert sent == frame_events([text, call, *ends])


@pytest.mark.parametrize(("api", "beat"), [("responses", b"event: keepalive"), ("messages", b"event: ping")])
async def test_a_long_tool_call_is_bridged_by_events_that_the_packages_pass_over(api, beat, monkeypatch):
    monkeypatch.setattr("warmroute_router.output.relay.HEARTBEAT_SECONDS", 0)
    case = trial(f"{api}-calls")
    sent, _ = await case.run(piece_bytes=lambda: 200)
    assert beat in sent
    assert case.comparable(assemble(api, sent)) == case.comparable(assemble(api, case.first_answer))


def test_all_tokens_of_a_held_call_count_once_it_is_sent():
    stream = ChatStream(Relaying("chat", True, 2))
    for token_ids, finish_reason in (([5, 6], None), ([7], None), ([8], "tool_calls")):
        choice = {"index": 0, "delta": {"tool_calls": [{}]}, "token_ids": token_ids, "finish_reason": finish_reason}
        stream.take(b"data: " + json.dumps({"choices": [choice]}).encode())
    assert list(stream.said.token_ids) == [5, 6, 7, 8]
