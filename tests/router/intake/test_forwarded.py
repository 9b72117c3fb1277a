"""What a forwarded turn remembers of the turns before it."""

import json
import random
import tracemalloc

import pytest

from tests.support.agent_turns import Conversation, forwarded
from tests.support.chat import write_chat_model
from warmroute_host.checkpoint import Checkpoint
from warmroute_router.apis import known_items
from warmroute_router.apis.fields import HttpError
from warmroute_router.apis.forwarded import CHAT, MESSAGES, RESPONSES
from warmroute_router.apis.known_items import KnownItems
from warmroute_router.apis.skimming import decode_item, skim_object, skimmed_items, with_items_decoded
from warmroute_router.intake.prompts import Intake
from warmroute_router.limits import MAX_DEPTH

PADDING = b'"user": "%b"' % (b"x" * 5000)


@pytest.fixture
def intake(tmp_path):
    return Intake(Checkpoint.open(write_chat_model(tmp_path, max_position_embeddings=2**20)[0]), ())


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES], ids=lambda api: api.name)
def test_only_the_items_that_are_new_to_a_tenant_and_salt_are_decoded(intake, api, monkeypatch):
    conversation, decoded = Conversation(random.Random(0)), []
    monkeypatch.setattr(known_items, "decode_item", lambda text: decoded.append(text) or decode_item(text))

    def count_decoded(tenant):
        decoded.clear()
        assert forwarded(intake, api, conversation.body(api), tenant).forward.token_ids
        return len(decoded)

    for _ in range(20):
        conversation.add_step()
    items = skimmed_items(skim_object(conversation.body(api)))
    assert count_decoded("ann") == sum(map(len, items.values()))
    assert count_decoded("ann") == 0
    conversation.add_step()
    assert 0 < count_decoded("ann") <= 6
    assert count_decoded("bob") > 40
    conversation.settings = {"cache_salt": "s"}
    assert count_decoded("ann") > 40


def test_a_skimmed_body_decodes_and_goes_on_as_a_plain_one_does(intake):
    messages = b'[ {"role" : "user", "content": "\\u00e9"} ]'
    body = b'{"messages": %b, %b, "a": [1.0, {"b": []}], "c": {"d": 1e2}, "e": null, "stream": true}'
    body %= messages, PADDING
    assert with_items_decoded(skim_object(body)) == json.loads(body)
    sent = forwarded(intake, CHAT, body).forward.body
    added = {"stream_options": {"include_usage": True, "continuous_usage_stats": False}, "return_token_ids": True}
    assert json.loads(sent) == json.loads(body) | added
    assert messages[2:-2] in sent


@pytest.mark.parametrize("field", [b"messages", b"tools", b"other"])
def test_a_fault_in_a_skimmed_body_is_refused_every_time(intake, field):
    def send(item):
        return forwarded(intake, CHAT, b'{"%b": [%b], %b}' % (field, item, PADDING))

    def nested(depth):
        return b"[" * depth + b"]" * depth

    send(nested(MAX_DEPTH - 2))
    faults = {nested(MAX_DEPTH - 1): "nested", nested(10**5): "nested", b'"\xff"': "JSON object", b"{": "JSON object"}
    for item, problem in [*faults.items()] * 2:
        with pytest.raises(HttpError, match=problem):
            send(item)


@pytest.mark.parametrize("value", ["word " * 2000, "word " * 2000 + "🙂", [[]] * 1000, "a"], ids=len)
def test_what_is_remembered_stays_within_its_bound(value, monkeypatch):
    monkeypatch.setattr(known_items, "MAX_BYTES", 2**20)
    tracemalloc.start()
    try:
        items = KnownItems()
        for number in range(100 if len(value) > 1 else 1000):
            call = {"function": {"name": "f", "arguments": json.dumps({"number": number, "value": value})}}
            body = json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}], "user": "x" * 5000})
            CHAT.to_chat(items.recall(skim_object(body.encode()), ""))
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 2**18 < kept_bytes < 2**20 * 1.1
