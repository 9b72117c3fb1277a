"""Completions that use vLLM's own fields, and what of a reply must be the same through a router as without one."""

import json
from pathlib import Path

import aiohttp
import pytest

RECORDINGS = Path(__file__).parent.parent / "router/front/recordings"
PROMPT = "The ferry leaves the old harbour every hour, and the tide decides how long the crossing takes."
PLAIN = {"model": "m", "prompt": PROMPT, "max_tokens": 8, "temperature": 0}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
_UNSAID = ["one§", "two§", "three§", "four§"]
_ON_REQUEST = {"return_token_ids": "prompt_token_ids", "prompt_logprobs": "prompt_logprobs"}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def cases_after(plain):
    """By name. `plain` is the server's choice for `PLAIN`, with its ids and logprobs, from which stops are taken."""
    ids = plain["token_ids"]
    words = plain["logprobs"]["tokens"]
    sampled = {"temperature": 1, "seed": 42}
    cases = {
        "min_p": {**sampled, "min_p": 1},
        "seed": {**sampled, "n": 2},
        "whole floats": {**sampled, "seed": 42.0, "max_tokens": 3.0, "n": "1"},
        "priority": {"priority": -3},
        "min_tokens and a stop token": {"min_tokens": 4, "stop_token_ids": [ids[1]]},
        "min_tokens and stop strings": {"min_tokens": 3, "stop": [words[1], words[5]]},
        "a stop string that begins within min_tokens": {"min_tokens": 3, "stop": words[2] + words[3]},
        "a kept stop string": {"stop": words[3][:-1], "include_stop_str_in_output": True},
        "a kept stop token": {"stop_token_ids": [ids[2]], "include_stop_str_in_output": True},
        "allowed_token_ids": {"allowed_token_ids": [500, 600, 700]},
        "a choice": {"structured_outputs": {"choice": ["north", "south"]}},
        "a regex": {"structured_outputs": {"regex": "[0-9]{3}"}},
        "a schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}},
        "truncation": {"truncate_prompt_tokens": 5, "return_token_ids": True},
        "truncation on the right": {"truncate_prompt_tokens": 5, "truncation_side": "right"},
        "truncated ids": {"prompt": list(range(1000, 1040)), "truncate_prompt_tokens": 7, "return_token_ids": True},
        "ids": {"prompt": ["a", "b c"], "n": 2, **sampled, "return_token_ids": True},
        "logprobs by id": {"logprobs": 2, "return_tokens_as_token_ids": True},
        "echo": {"echo": True, "logprobs": 1, "return_tokens_as_token_ids": True},
        "echo of two": {"echo": True, "logprobs": 0, "return_tokens_as_token_ids": True, "n": 2, **sampled},
        "prompt_logprobs": {"prompt": ["The tide turns", "A ferry"], "prompt_logprobs": 1, "max_tokens": 2},
        "beams": {"use_beam_search": True, "n": 2, "max_tokens": 3, "return_token_ids": True},
        "fields that vLLM ignores": {"best_of": 3, "guided_regex": "a", "user": "ann", "vllm_xargs": {"a": 1}},
        "bad_words": {"bad_words": [words[0], words[2]]},
        "logprob_token_ids": {"logprobs": 1, "logprob_token_ids": [500, 600], "return_tokens_as_token_ids": True},
    }
    streamed = ("ids", "a kept stop string", "min_tokens and stop strings", "echo")
    cases |= {f"{name}, streamed": cases[name] | _STREAMED for name in streamed}
    cases["running usage"] = {**_STREAMED, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
    cases["five stop strings"] = {"stop": [*_UNSAID, words[3]]}
    return {name: PLAIN | fields for name, fields in cases.items()}


def as_vllm_takes_it(fields):
    return fields | {"stop": fields["stop"][-1:]} if fields.get("stop", "")[:4] == _UNSAID else fields


async def complete(url, fields, headers=None):
    """The parts of a reply: its events, or else the one whole."""
    async with aiohttp.request("POST", f"{url}/v1/completions", json=fields, headers=headers) as response:
        text = await response.text()
    assert response.status == 200, text
    if not fields.get("stream"):
        return [json.loads(text)]
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def gist(parts, fields):
    """A stream's pieces are joined, since they may be cut at other places."""
    choices = {}
    for part in parts:
        for piece in part["choices"]:
            choice = choices.setdefault(str(piece["index"]), {"text": "", "token_ids": [], "logprobs": []})
            choice["text"] += piece["text"]
            choice["token_ids"] += piece.get("token_ids") or []
            if logprobs := piece.get("logprobs"):
                names = ("tokens", "token_logprobs", "top_logprobs")
                choice["logprobs"] += map(list, zip(*(logprobs[name] for name in names), strict=True))
            if part.get("usage") and fields.get("stream"):
                choice["running_usage"] = _counts(part["usage"])
            for name in ("finish_reason", *(shown for asked, shown in _ON_REQUEST.items() if asked in fields)):
                choice[name] = choice.get(name) or piece.get(name)
    return {"choices": choices, "usage": _counts(parts[-1]["usage"])}


def roughly(value):
    """For `==`. Logprobs move a little with what else is in the batch."""
    if isinstance(value, dict):
        return {name: roughly(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(roughly, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def _counts(usage):
    return [usage[name] for name in ("prompt_tokens", "completion_tokens", "total_tokens")]
