"""Seeded mutations of good input. A refusal is fine; a 500, an UNKNOWN, a hang or a crash is not."""

import asyncio
import json
import logging
import random
from collections import Counter
from contextlib import suppress

import aiohttp
import grpc
import pytest
from google.protobuf import json_format

from tests.faults.mutations import damaged, mutated
from tests.index.blocks import member
from tests.support.chat import CLOCK, WEATHER, write_chat_model
from tests.support.models import write_checkpoint
from warmroute_index.members import Member
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router import limits as protobuf_limits
from warmroute_router.chat.output import OutputParser
from warmroute_router.limits import check_json_limits
from warmroute_router.request import OutputFormat, Thinking
from warmroute_router.tenants import ApiKey

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "maxLength": 2}, "b": {"enum": [1, None]}}}
CALL = {"id": "c1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning": "hm"},
    {"role": "tool", "content": "noon", "tool_call_id": "c1"},
]
SAMPLING = {"max_tokens": 2, "temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "n": 2, "stop": ["x"]}
SAMPLING |= {"stop_token_ids": [5], "logit_bias": {"7": 1}, "repetition_penalty": 1.1, "frequency_penalty": 0.1}
COMMON = {"model": "toy", "cache_salt": "s", "priority": 1}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
FORMAT = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
RESPONSE = {
    "instructions": "Be brief.",
    "input": [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "call_id": "c1", "namespace": "n", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "noon"},
    ],
    "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "clock", "strict": True}]}],
    "tool_choice": {"type": "function", "namespace": "n", "name": "clock"},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 2,
}
MESSAGE = {
    "system": [{"type": "text", "text": "Be brief."}],
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "clock", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "noon"}]},
    ],
    "tools": [{"name": "clock", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "thinking": {"type": "disabled"},
    "stop_sequences": ["x"],
}
HTTP_REQUESTS = [
    ("/v1/completions", {"prompt": ["hello", "é"], "echo": True, "logprobs": 2, "score_from": 1, **SAMPLING, **COMMON}),
    ("/v1/completions", {"prompt": [[3, 4]], "max_tokens": 2, "response_format": FORMAT, **STREAM}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": [CLOCK], "tool_choice": "required", **SAMPLING}),
    (
        "/v1/chat/completions",
        {
            "messages": MESSAGES[:1],
            "tools": [WEATHER],
            "tool_choice": CALL | {"function": {"name": "weather"}},
            **STREAM,
        },
    ),
    (
        "/v1/chat/completions",
        {"messages": MESSAGES[:1], "chat_template_kwargs": {"enable_thinking": False}, "logprobs": True},
    ),
    ("/v1/responses", RESPONSE),
    ("/v1/responses", {"input": "hi", "text": {"format": {"type": "json_schema", "schema": SCHEMA}}, "stream": True}),
    ("/v1/messages", {**MESSAGE, "stream": True, "max_tokens": 2}),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", {"messages": MESSAGES}),
    ("/detokenize", {"tokens": [3, 4]}),
]
CHAT = {"messages": [{"role": "user", "content": "hi"}], "tools": [json.dumps(CLOCK)], "tool_choice": "required"}
PROMPTS = [{"text": "hello"}, {"token_ids": {"ids": [3, 4]}}, {"chat": CHAT}]
GRPC_REQUESTS = [
    ("Generate", {"prompts": PROMPTS, "sampling": SAMPLING, **COMMON}),
    ("GenerateStream", {"prompts": PROMPTS[:2], "sampling": {"echo": True, "logprobs": 1, "score_from": 1}}),
    ("Generate", {"prompts": PROMPTS[:1], "sampling": {"json_schema": json.dumps(SCHEMA)}}),
    ("Explain", {"prompts": PROMPTS, "sampling": SAMPLING}),
    ("Tokenize", {"prompts": PROMPTS}),
    ("Detokenize", {"token_ids": [3, 4]}),
]


@pytest.fixture
async def running(cluster, tmp_path, caplog):
    """A real engine, since logprobs and grammars need one."""
    write_checkpoint(tmp_path, max_position_embeddings=640)
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 2, "eos_token_id": 1}))
    cluster.model, _ = write_chat_model(tmp_path, markers="added")
    await cluster.start(1, simulated=False, device="cpu", threads=1, cache_tokens=4096)
    yield cluster.routers[0].running
    await cluster.until_idle()
    assert [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


async def test_http_requests(running, pytestconfig):
    rng, statuses = random.Random(pytestconfig.getoption("fault_seed")), Counter()
    async with aiohttp.ClientSession(running.http_url) as http:
        for _ in range(pytestconfig.getoption("fault_requests") * 3):
            path, good = rng.choice(HTTP_REQUESTS)
            body = damaged(rng, json.dumps(good).encode()) if rng.random() < 0.15 else json.dumps(mutated(rng, good))
            async with asyncio.timeout(60), http.post(path, data=body) as reply:
                text = await reply.text()
            assert reply.status in (200, 400, 404), (body, text)
            assert "server_error" not in text, (body, text)
            statuses[reply.status] += 1
    assert min(statuses[200], statuses[400]) > statuses.total() / 10


@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
async def test_grpc_requests(running, pytestconfig):
    rng, codes = random.Random(pytestconfig.getoption("fault_seed")), Counter()
    methods = pb.DESCRIPTOR.services_by_name["Router"].methods_by_name
    async with grpc.aio.insecure_channel(running.grpc_address) as channel:
        for _ in range(pytestconfig.getoption("fault_requests") * 2):
            name, good = rng.choice(GRPC_REQUESTS)
            kind = getattr(pb, methods[name].input_type.name)
            try:
                data = json_format.ParseDict(mutated(rng, good), kind()).SerializeToString()
            except (json_format.ParseError, TypeError, SystemError):  # No message can hold that value.
                data = damaged(rng, json_format.ParseDict(good, kind()).SerializeToString())
            call = channel.unary_stream(f"/warmroute.v1.Router/{name}")(data, timeout=60)
            with suppress(grpc.aio.AioRpcError):
                [_ async for _ in call]
            code = (await call.code()).name
            assert code in ("OK", "INVALID_ARGUMENT", "NOT_FOUND"), (name, data, await call.details())
            codes[code] += 1
    assert min(codes["OK"], codes["INVALID_ARGUMENT"]) > codes.total() / 10


def test_parsers_of_bytes_refuse_with_value_errors_only(monkeypatch):
    monkeypatch.setattr(protobuf_limits, "MAX_FIELDS", 40)
    monkeypatch.setattr(protobuf_limits, "SMALL_BYTES", 80)
    message = json_format.ParseDict(GRPC_REQUESTS[0][1], pb.GenerateRequest()).SerializeToString()
    parsers = [
        (member("w").to_json(), Member.from_json),
        (b"team/ann=YWJj==", lambda data: ApiKey.parse(data.decode(errors="surrogateescape"))),
        (b'{"a":[' * 64 + b'"\\"["' + b"]}" * 64, check_json_limits),
        (message, lambda data: protobuf_limits.check_protobuf_limits(data, pb.GenerateRequest.DESCRIPTOR)),
    ]
    rng = random.Random(0)
    for good, parse in parsers:
        parse(good)
        refusals = 0
        for _ in range(3000):
            try:
                parse(damaged(rng, good))
            except ValueError:
                refusals += 1
        assert 0 < refusals < 3000


def test_the_output_parser_takes_anything_and_gives_the_same_however_it_is_cut():
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f"', ', "arguments": ', "<|python_tag|>"]
    words += [*'{}[]"\\<; \na', "{}", "<tool"]
    rng = random.Random(0)

    def parse(output_format, pieces):
        parser = OutputParser(output_format)
        results = [*(parser.push(piece, is_last=False) for piece in pieces), parser.push("", is_last=True)]
        texts = ["".join(getattr(result, part) for result in results) for part in ("reasoning", "content")]
        return texts, [tuple(call) for result in results for call in result.calls]

    for _ in range(4000):
        output_format = OutputFormat(rng.choice(list(Thinking)), rng.choice([{}, {"f": {}}]))
        text = "".join(rng.choices(words, k=rng.randint(0, 10)))
        assert parse(output_format, [text]) == parse(output_format, text), (output_format, text)
