"""One greedy turn on any of the four APIs, and what its reply says."""

import json
import random
import urllib.request
from typing import NamedTuple

from tests.real_vllm.servers import KEY

APIS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "responses": "/v1/responses",
    "messages": "/v1/messages",
}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_WORDS = "the ferry leaves old harbor every hour and comes back with fish salt rope tea wool for our town"


class Turn(NamedTuple):
    text: str
    prompt_tokens: int
    cached_tokens: int
    predicted_tokens: int
    worker: str
    written_tokens: int | None


def words(count):
    """A new text, of one token a word."""
    return "".join(f" {word}" for word in random.choices(_WORDS.split(), k=count))


def body_of(api, text, max_tokens=6, **fields):
    messages = [{"role": "user", "content": text}]
    own = {
        "completions": {"prompt": text, "max_tokens": max_tokens},
        "responses": {"input": text, "max_output_tokens": max_tokens},
    }.get(api, {"messages": messages, "max_tokens": max_tokens})
    if fields.get("stream") and api in ("completions", "chat"):
        own["stream_options"] = {"include_usage": True}
    return {**own, "temperature": 0, **fields}


def post(url, body):
    headers = {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    try:
        return urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=120)
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{url} answered {error.code}: {error.read()}") from None


def read_status(router):
    return json.load(urllib.request.urlopen(f"{router}/status"))


def predict(router, api, text):
    """The best hit on any worker that could take the prompt."""
    (explained,) = json.load(post(f"{router}/explain", body_of(api, text)))["prompts"]
    return max(worker["predicted_cached_tokens"] for worker in explained["workers"] if worker["price"])


def ask(router, api, text, **fields):
    reply = post(router + APIS[api], body_of(api, text, **fields)).read().decode()
    if fields.get("stream"):
        parts = [json.loads(line[5:]) for line in reply.splitlines() if line.startswith("data: {")]
    else:
        parts = [json.loads(reply)]
    usage = [usage for part in parts if (usage := part.get("response", part).get("usage"))][-1]
    (used,) = usage["prompts"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    assert used["cached_tokens"] == (details["cached_tokens"] if details else usage["cache_read_input_tokens"])
    counts = used["prompt_tokens"], used["cached_tokens"], used["predicted_cached_tokens"]
    told = usage | (details or {})
    written = told.get("created_cache_tokens", told.get("cache_write_tokens", told.get("cache_creation_input_tokens")))
    return Turn("".join(map(text_of, parts)), *counts, used["worker"], written)


def text_of(part):
    """Of a whole reply, or of one event."""
    if "choices" in part:
        said = [choice.get("message") or choice.get("delta") or choice for choice in part["choices"]]
        return "".join(each.get("content") or each.get("text") or "" for each in said)
    if "delta" in part:
        return part["delta"] if isinstance(part["delta"], str) else part["delta"].get("text", "")
    blocks = part["output"][0]["content"] if part.get("output") else part.get("content", [])
    return "".join(block["text"] for block in blocks)
