"""What the official `openai` and `anthropic` packages make of a stream's bytes."""

import json

import anthropic
import httpx2
import openai

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
ERRORS = (openai.APIError, anthropic.APIError)
_DRAWN_FIELDS = {"id", "call_id", "signature", "created", "created_at", "prompts"}
_body = [b""]


def _client(kind):
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, headers=headers, content=_body[0]))
    return kind(base_url="http://127.0.0.1", api_key="unused", http_client=httpx2.Client(transport=transport))


_OPENAI = _client(openai.OpenAI)
_ANTHROPIC = _client(anthropic.Anthropic)


def events_of(stream):
    return [json.loads(line[6:]) for line in stream.split(b"\n") if line.startswith(b"data: {")]


def assemble(api, stream):
    """The reply as a caller of the package's own helper gets it. Raises what the package raises."""
    _body[0] = stream
    if api == "chat":
        with _OPENAI.chat.completions.stream(model="m", messages=[]) as events:
            return events.until_done().current_completion_snapshot.to_dict(warnings=False)
    if api == "messages":
        with _ANTHROPIC.messages.stream(model="m", messages=[], max_tokens=1) as events:
            return events.get_final_message().to_dict(warnings=False)
    with _OPENAI.responses.stream(model="m", input="") as events:
        last = list(events)[-1]
    _check_items([event for event in events_of(stream) if event["type"] != "keepalive"])
    return last.response.to_dict(warnings=False)


def without_drawn_ids(value):
    if isinstance(value, dict):
        return {name: without_drawn_ids(inner) for name, inner in value.items() if name not in _DRAWN_FIELDS}
    return [without_drawn_ids(inner) for inner in value] if isinstance(value, list) else value


def _check_items(events):
    """The package takes a Responses reply from its last event. Codex takes it from the others, so they must agree."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert len({event["response"]["id"] for event in events if "response" in event}) == 1
    items = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == items
    for index, item in enumerate(items):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert [event["type"] for event in own].count("response.output_item.added") == 1
        text = item["content"][0]["text"] if "content" in item else item["arguments"]
        assert "".join(event.get("delta", "") for event in own) == text
        assert [event["text"] for event in own if "text" in event] in ([], [text])
