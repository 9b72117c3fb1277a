"""What a running cluster offers, with one line for each thing. It is asked only as a user could ask it."""

import json
import re
import sys
import tempfile
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tests.release.declared import json_paths
from tests.support.chat import WEATHER, write_chat_model
from tests.support.commands import FREE_PORTS, Command
from tests.support.redis_process import RedisProcess
from tests.support.waiting import block_until
from warmroute.cli import main

MESSAGES = [{"role": "user", "content": "Will it rain in the north today, or in the south?"}]
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_SHORT = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}
_GENERATING = """
    model cache_salt priority stream stream_options max_tokens temperature top_p top_k seed n stop stop_token_ids
    ignore_eos presence_penalty frequency_penalty repetition_penalty logit_bias echo score_from response_format
    skip_special_tokens logprobs"""
_CHATTING = """
    messages tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_effort add_generation_prompt
    continue_final_message"""
POSTS = {
    "/v1/completions": ({"prompt": "Once upon a time " * 3, **_SHORT}, f"prompt add_special_tokens {_GENERATING}"),
    "/v1/chat/completions": (
        {"messages": MESSAGES, "tools": [WEATHER], **_SHORT},
        f"max_completion_tokens top_logprobs {_GENERATING} {_CHATTING}",
    ),
    "/tokenize": ({"messages": MESSAGES}, f"prompt model add_special_tokens {_CHATTING}"),
    "/detokenize": ({"tokens": [70, 71]}, "tokens model"),
    "/explain": ({"messages": MESSAGES}, f"prompt model cache_salt {_CHATTING}"),
}
"""A good body for each route, and the fields to ask about."""
FORWARDED_POSTS = {
    "/v1/chat/completions": {"messages": MESSAGES, **_SHORT},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 3},
    "/v1/messages": {"messages": MESSAGES, **_SHORT},
    "/v1/messages/count_tokens": {"messages": MESSAGES},
}
GETS = "/ /health /ready /status /requests /metrics /v1/models /v1/models/toy"
_OF_NO_FIELD = [[[]]]
"""A route that reads a field refuses this value by the field's name. One that ignores the field does not."""


def call(url, body=None):
    """The reply's status, its headers, and its JSON: the body, or each event's data."""
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode())
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        text = reply.read().decode()
    if reply.headers.get_content_type() == "text/event-stream":
        return reply.status, reply.headers, [json.loads(data) for data in re.findall(r"^data: (\{.*)", text, re.M)]
    return reply.status, reply.headers, json.loads(text) if text.startswith("{") else text


@contextmanager
def _processes(folder):
    """Gives a router with a simulated worker, and a router in front of a stand-in vLLM server."""
    model, _ = write_chat_model(folder)
    with ExitStack() as stack:
        shared = model, "--served-model-name", "toy", "--redis", stack.enter_context(RedisProcess()).url
        server = stack.enter_context(Command(model, program=(sys.executable, "-m", "warmroute.lab.stand_in")))
        stack.enter_context(Command("worker", *shared, "--simulated", "--draft", "ngram"))
        own = stack.enter_context(Command("router", *shared, *FREE_PORTS, "--usage-log", folder / "usage"))
        bridged = "--cluster", "other", "--vllm", server.wait_for(r"at (http\S+)\n")[1]
        yield own, stack.enter_context(Command("serve", *shared, *FREE_PORTS, *bridged))


def running_lines():
    with tempfile.TemporaryDirectory() as folder, _processes(Path(folder)) as (own, bridged):
        own_url, bridged_url = (router.wait_for(r"Status +(\S+)/\n")[1] for router in (own, bridged))
        block_until(lambda: call(f"{own_url}/ready")[0] == 200, seconds=60)
        yield from _route_lines(own_url)
        yield from _forwarded_lines(bridged_url)
        yield from _metric_lines(call(f"{own_url}/metrics")[2])
        yield from _printed_lines(own.grpc_address().rpartition(":")[2], Path(folder))
        records = [json.loads(line) for line in Path(folder, "usage").read_text().splitlines()]
        yield from (f"usage-log record has {path}" for path in json_paths(records))


def _reply_lines(label, url, body=None):
    status, headers, content = call(url, body)
    yield f"http {label} answers {status} in {headers.get_content_type()}"
    yield from (f"http {label} has header {name}" for name in headers if name.startswith("x-"))
    yield from (f"http {label} gives {path}" for path in json_paths(content))


def _route_lines(url):
    for path, (body, fields) in POSTS.items():
        yield from _reply_lines(path, url + path, body)
        yield from _reply_lines(f"{path}, unknown model,", url + path, {**body, "model": "other"})
        if "stream" in fields:
            yield from _reply_lines(f"{path}, streamed,", url + path, body | STREAMED)
        for field in fields.split():
            status, _, content = call(url + path, {**body, field: _OF_NO_FIELD})
            if status == 400 and content["error"]["param"].startswith(field):
                yield f"http {path} takes {field}"
    for path in GETS.split():
        yield from _reply_lines(path, url + path)


def _forwarded_lines(url):
    """Most of such a reply is the server's. Ours is what we add to its usage, and the shape of our own refusals."""
    for path, body in FORWARDED_POSTS.items():
        for label, more in ((f"{path}, forwarded,", {}), (f"{path}, forwarded and streamed,", STREAMED)):
            lines = _reply_lines(label, url + path, body | more)
            yield from (line for line in lines if " gives " not in line or "usage.prompts" in line)
        yield from _reply_lines(f"{path}, forwarded to an unknown model,", url + path, {**body, "model": "other"})
    yield from (line for line in _reply_lines("/status", f"{url}/status") if "vllm." in line)


def _metric_lines(text):
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if sample.name.startswith("warmroute_"):
                labels = [name if name in ("le", "worker") else f"{name}={v}" for name, v in sample.labels.items()]
                yield f"metric {sample.name} is a {family.type}{''.join(f' by {label}' for label in labels)}"


def _printed_lines(port, folder):
    trace = folder / "trace"
    trace.write_text('{"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]}\n')
    router = ["--grpc-port", port]
    for name, *arguments in (
        ["generate", "hello", "--max-tokens", "2", *router],
        ["explain", "hello", *router],
        ["status", *router],
        ["simulate", "--trace", str(trace), "--policy", "warm"],
    ):
        printed = CliRunner().invoke(main, [name, *arguments, "--json"]).stdout
        yield from (f"printed {name} --json gives {path}" for path in json_paths(json.loads(printed)))
