"""Streams of real vLLM, cut at any event and carried on by the router's relay. Live, or from what was recorded."""

import hashlib
import io
import json
import lzma
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import msgspec

from tests.index.blocks import member
from tests.real_vllm.scripted import END, marked_tokenizer
from tests.support.placements import placement_of
from tests.support.sdk_streams import PATHS, assemble, events_of, without_drawn_ids
from warmroute_host.vocabulary import Vocabulary
from warmroute_index.layout import Layout
from warmroute_proto.errors import UnavailableError
from warmroute_proto.link.jobs import Delta, Forward, Relayed, Sampling, Update
from warmroute_proto.token_ids import pack_ids
from warmroute_router.admission import Admission
from warmroute_router.apis.forwarded import APIS
from warmroute_router.intake.outgoing import read_settings, write_body
from warmroute_router.observing.metrics import Metrics
from warmroute_router.observing.trace import Trace
from warmroute_router.output.delivery import CannotResume
from warmroute_router.output.interface import Accounts
from warmroute_router.output.relay import Relay
from warmroute_router.placement.offers import Offer
from warmroute_router.request import ForwardedPrompt, Prompt
from warmroute_router.tenants import Tenant
from warmroute_router.text.tokenizer import TextTokenizer
from warmroute_servers.usage import ServerUsage

RECORDINGS = Path(__file__).parents[1] / "router" / "output" / "recordings"
_THOUGHT = "The zone is new, so <b> look.\n</think>\n\n"
_TEXT = "One moment, 서울 señor: 3 < 4."


def _hermes_call(zone):
    return f'\n<tool_call>\n{{"name": "weather", "arguments": {{"zone": "{zone}"}}}}\n</tool_call>'


def _xml_call(zone):
    return f"\n<tool_call>\n<function=weather>\n<parameter=zone>\n{zone}\n</parameter>\n</function>\n</tool_call>"


def _answers(opening, call):
    thought = opening + _THOUGHT
    return {
        "ASK-CALLS": thought + _TEXT + call("north") + call("south") + END,
        "ASK-SILENT": thought + call("north").lstrip() + END,
        "ASK-TEXT": thought + _TEXT + " Counting slowly, until HALT and beyond." + END,
    }


SETUPS = {
    "hermes": ("qwen3", _answers("<think>\n", _hermes_call)),
    "qwen3_coder": ("qwen3_5_think", _answers("", _xml_call)),  # This template opens the thought itself.
}
"""By vLLM's tool parser: the chat template, and what the model says."""


@dataclass(frozen=True)
class Case:
    api: str
    cue: str
    limit: int = 200
    extra: dict = field(default_factory=dict)
    is_warm: bool = True

    @property
    def fields(self):
        tool = {"name": "weather", "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}}}
        messages = [{"role": "user", "content": self.cue}]
        own = {
            "chat": {
                "messages": messages,
                "max_tokens": self.limit,
                "tools": [{"type": "function", "function": tool}],
                "stream_options": {"include_usage": True},
            },
            "responses": {"input": messages, "max_output_tokens": self.limit, "tools": [{"type": "function", **tool}]},
            "messages": {
                "messages": messages,
                "max_tokens": self.limit,
                "tools": [{"name": "weather", "input_schema": tool["parameters"]}],
            },
        }
        return {"model": "m", "stream": True, "temperature": 0, **own[self.api], **self.extra}

    @property
    def body(self):
        return json.dumps(self.fields).encode()


_RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
CASES = {
    **{f"{api}-calls": Case(api, "ASK-CALLS", is_warm=False) for api in PATHS},
    **{f"{api}-call-without-text": Case(api, "ASK-SILENT") for api in PATHS},
    **{f"{api}-text": Case(api, "ASK-TEXT") for api in PATHS},
    **{f"{api}-limit-in-thought": Case(api, "ASK-TEXT", limit=5) for api in PATHS},
    **{f"{api}-limit-in-text": Case(api, "ASK-TEXT", limit=27) for api in PATHS},
    "chat-stop-string": Case("chat", "ASK-TEXT", extra={"stop": ["HALT"]}),
    "chat-all-details": Case(
        "chat", "ASK-SILENT", extra={"return_token_ids": True, "logprobs": True, "stream_options": _RUNNING_USAGE}
    ),
    "messages-thinking-budget": Case(
        "messages", "ASK-TEXT", limit=1025, extra={"thinking": {"type": "enabled", "budget_tokens": 1024}}
    ),
}


@cache
def tokenizer():
    return TextTokenizer(Vocabulary(SimpleNamespace(has_tokenizer=True, load_tokenizer_or_blank=marked_tokenizer)))


class Tape:
    """A server's answers by request. With `ask`, what is missing is fetched."""

    def __init__(self, answers=None, ask=None):
        self.answers = answers or {}
        self._ask = ask
        self._used = {}

    @classmethod
    @cache
    def load(cls, setup):
        return cls(json.loads(lzma.decompress((RECORDINGS / f"{setup}.json.xz").read_bytes())))

    def save(self, setup):
        (RECORDINGS / f"{setup}.json.xz").write_bytes(lzma.compress(json.dumps(self._used).encode()))

    def answer(self, path, body, *, is_warm=False):
        key = hashlib.sha256(json.dumps([path, json.loads(body)], sort_keys=True).encode()).hexdigest()[:16]
        if key not in self.answers:
            assert self._ask, "the router sends what was not recorded; see tests/real_vllm/test_rescue.py"
            for _ in range(1 + is_warm):
                self.answers[key] = self._ask(path, body)
        self._used[key] = self.answers[key]
        return self.answers[key].encode()


class Trial:
    """One case, on one server's answers."""

    def __init__(self, tape, name, case=None, version=(), cached_tokens=None):
        self._tape = tape
        self.case = case or CASES[name]
        self._path = PATHS[self.case.api]
        fields = self.case.fields
        prompt_ids = json.loads(tape.answer(f"{self._path}/render", self.case.body))["token_ids"]
        body, relaying = write_body(
            APIS[self._path], b"", fields, read_settings(fields, Tenant()), name, [member("a", version=version)]
        )
        prompt = Prompt(pack_ids(prompt_ids), Sampling(self.case.limit), forward=Forward(self._path, body))
        self._forwarded = ForwardedPrompt(prompt, False, relaying)
        self.first_answer = tape.answer(self._path, body, is_warm=self.case.is_warm)
        self.event_count = self.first_answer.count(b"\n\n")
        self._cached_tokens = self._reported_usage().cached_tokens if cached_tokens is None else cached_tokens

    async def run(self, *cuts, piece_bytes=lambda: 2**30, is_rescued=True):
        """Each server but the last is lost after so many events. Returns the caller's bytes, and the trace."""
        trace = Trace(Metrics(), "", [])
        relay = Relay(self._forwarded, tokenizer(), Accounts(Admission(1).admit(), trace, Counter()))
        workers = placement_of("abc", layout=Layout.full_attention(32)).workers
        for worker, cut in zip(workers, [*cuts, None] if is_rescued else cuts, strict=False):
            rest = relay.remainder(0)
            if isinstance(rest, CannotResume):
                raise UnavailableError(rest.reason)
            relay.begin(0, Offer(worker, self._cached_tokens, self._cached_tokens, None))
            relay.take(0, Update(0, relayed=Relayed(b"", 200, "text/event-stream")))
            events = self._tape.answer(self._path, rest.prompt.forward.body).split(b"\n\n")[:-1]
            body = io.BytesIO(b"".join(event + b"\n\n" for event in events[:cut]))
            while piece := body.read(piece_bytes()):
                relay.take(0, Update(0, relayed=Relayed(piece)))
            if relay.stream.is_whole:
                break
        if is_rescued:
            assert relay.take(0, Update(0, deltas=(Delta(0, (), "", "stop"),)))
        relay.end(None if is_rescued else UnavailableError("lost"))
        sent = b"".join([events async for events in relay.events(lambda _: False)])
        sent += relay.last_events() if is_rescued else b""
        trace.usage = relay.close()
        return sent, trace

    async def check_every_cut(self):
        api = self.case.api
        whole, whole_trace = await self.run()
        first_id = assemble(api, whole)["id"]
        wanted = self.comparable(assemble(api, self.first_answer if api != "chat" else whole))
        assert not whole_trace.is_estimate
        for cuts in [(cut,) for cut in range(self.event_count)] + [(cut, 5) for cut in range(1, 16, 3)]:
            sent, trace = await self.run(*cuts)
            reply = assemble(api, sent)
            assert self.comparable(reply) == wanted, cuts
            if cuts[0]:
                assert reply["id"] == first_id
                assert api != "chat" or len({chunk["id"] for chunk in events_of(sent)}) == 1
            assert _counts(trace.usage) == _counts(whole_trace.usage), cuts
            if len(cuts) == 1:
                has_moved_text = trace.usage.prompts[0].worker == "a"
                had_usage = api == "chat" and cuts[0] == self.event_count - 1
                assert trace.is_estimate == (has_moved_text and not had_usage), cuts

    def comparable(self, reply):
        if "stop" in self.case.extra:  # vLLM then counts only those reasoning tokens whose step let text out.
            del reply["usage"]["completion_tokens_details"]
        return without_drawn_ids(reply)

    def _reported_usage(self):
        last = [event for event in events_of(self.first_answer) if event.get("response", event).get("usage")][-1]
        return msgspec.convert(last.get("response", last)["usage"], ServerUsage)


def _counts(usage):
    return usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
