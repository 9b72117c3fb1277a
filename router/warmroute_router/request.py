"""A request as a front end hands it over, and its prompts once they are ready to place."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from operator import eq
from typing import Any, Self

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from warmroute_index.members import Capability, Member
from warmroute_proto.link.fit import Fit, fit_of
from warmroute_proto.link.jobs import Forward, Pull, Sampling
from warmroute_proto.link.outline import HEAD_FIELDS
from warmroute_proto.replies import ToolCall
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.dialects import Dialect
from warmroute_router.tenants import Stake, Tenant
from warmroute_servers.vllm.versions import is_older

INSTRUCTION_ROLES = ("system", "developer")
COMMON_ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool")


class SamplingOptions(Struct, frozen=True):
    """Unchecked. None asks for the default. router.proto documents the fields, and `Sampling` the last three."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    n: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = {}
    logprobs: int | None = None
    echo: bool = False
    score_from: int | None = None
    json_schema: Mapping[str, Any] | None = None
    keep_special_tokens: bool = False
    keeps_stop_text: bool = False
    min_tokens: int = 0
    server_fields: Mapping[str, Any] = {}


class Truncation(Struct, frozen=True):
    tokens: int
    """How many to keep. -1 keeps as many as leave room for one of output."""
    keeps_end: bool = True


class Message(Struct, frozen=True):
    role: str
    content: str = ""
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""


class Chat(Struct, frozen=True):
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    """In OpenAI's form. Templates print them, so the order of their keys is part of the prompt."""
    tool_choice: str = "auto"
    tool_name: str = ""
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = {}
    reasoning_effort: str = ""
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    effort_is_hint: bool = False
    """Whether an effort that the model lacks is passed over. Agents send one whatever the model is."""
    unlisted_tools: int = 0
    """How many of the last tools are kept from the template, because a message describes them."""


_IDS_AT_ONCE = 2**18
"""Other threads wait while ids are copied, but not while their parts are joined."""


class PackedIds(Struct, frozen=True):
    """Token ids that a front end has read in bulk. There is at least one."""

    token_ids: bytes
    largest: int

    @classmethod
    def narrow(cls, ids: NDArray[np.uint64]) -> Self | None:
        """None if there is no id, or one that does not fit."""
        if len(ids) and (largest := ids.item(ids.argmax())) < 2**32:  # `max` goes through far more code.
            starts = range(0, len(ids), _IDS_AT_ONCE)
            return cls(b"".join([ids[at : at + _IDS_AT_ONCE].astype("<u4").tobytes() for at in starts]), largest)
        return None


Plain = str | Sequence[int] | PackedIds
Content = Plain | Chat | None
"""Text, token ids or a chat. None stands for a prompt that gave none of them."""


class Request(Struct, frozen=True):
    prompts: Sequence[Content]
    sampling: SamplingOptions = SamplingOptions()
    model: str = ""
    cache_salt: str = ""
    add_special_tokens: bool = True
    """For text. A chat's template writes its own."""
    default_max_tokens: int = 128
    """For text and token ids, if the generation config has none. A chat runs to its end."""
    tenant: Tenant = Tenant()
    priority: int = 0
    is_streamed: bool = False
    truncation: Truncation | None = None
    """For text and token ids."""
    echoes_text: bool = True
    """If not, `echo` only scores the prompt."""
    suffix: str = ""
    """What is to follow the output. Only an outside server knows how its model writes that into a prompt."""


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()
    """The model may open a thought."""
    OPENED = auto()
    """The prompt has opened one."""


@dataclass(frozen=True)
class OutputFormat:
    thinking: Thinking = Thinking.NEVER
    tools: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each one's parameters, by its name. Empty if the answer is not searched for calls."""
    reads_bare_calls: bool = True
    """Off where a grammar binds the marked calls, since bare JSON is free text to that grammar."""
    dialect: Dialect = Dialect()  # noqa: RUF009 (It is a tuple.)


class Parts(Struct, frozen=True):
    """Hashes of a chat's parts, to tell which of them a later chat has changed."""

    head: tuple[int, ...]
    """Of the outline's `HEAD_FIELDS`, or the first of them."""
    messages: tuple[int, ...]
    messages_field: str = "messages"

    @classmethod
    def of_outline(cls, texts: list[bytes], messages_field: str) -> Self:
        hashes = tuple(map(hash, texts))
        return cls(hashes[: len(HEAD_FIELDS)], hashes[len(HEAD_FIELDS) :], messages_field)

    @classmethod
    def of_chat(cls, chat: Chat) -> Self:
        head = hash(repr(chat.template_kwargs)), hash(repr(chat.tools))
        messages = [hash((each.role, each.content, each.reasoning, *each.tool_calls)) for each in chat.messages]
        return cls(head, tuple(messages))

    def count_same_messages(self, other: "Parts") -> int:
        return sum(takewhile(bool, map(eq, self.messages, other.messages)))

    def name_first_change(self, other: "Parts") -> str | None:
        for name, own, others in zip(HEAD_FIELDS, self.head, other.head, strict=False):
            if own != others:
                return name
        same = self.count_same_messages(other)
        return f"{self.messages_field}[{same}]" if same < min(len(self.messages), len(other.messages)) else None


NEWER_SERVER = "new enough server"
"""What a worker lacks if its server is older than a prompt's `least_version`."""

ONLY_WHOLE_REQUESTS = "this model's servers take only whole requests; use the HTTP routes under /v1"


class Prompt(Struct, frozen=True):
    token_ids: bytes
    """Packed. These very ids are hashed and run."""
    sampling: Sampling
    samples: int = 1
    cache_key: str = ""
    adapter: str = ""
    score_from: int | None = None
    generation_prompt_at: int = 0
    """Where a chat's generation prompt starts, or 0."""
    echo: str | None = None
    """The text to put in front of the output."""
    output_format: OutputFormat | None = None
    """None if the output is plain text."""
    grammar_field: str = "sampling.json_schema"
    """The field that errors about the grammar name."""
    priority: int = 0
    """Among prompts that wait at the router, the lowest goes first."""
    forward: Forward | None = None
    """If given, this is what runs, and `token_ids` only place it."""
    is_pooling: bool = False
    """Whether it asks for embeddings or scores. Its ids then only stand for the size of any number of inputs."""
    is_seeded: bool = False
    """Whether the caller chose the seed, and so counts on the very tokens that it gives."""
    has_server_text: bool = False
    """Whether the server makes the output's text, for want of a tokenizer here."""
    is_resumed: bool = False
    """Whether `forward` carries on a reply that another server began."""
    is_moved: bool = False
    """Whether it was on another worker before."""
    skips_cache: bool = False
    """Whether all of it must run, as on vLLM once any of it is scored."""
    least_version: tuple[int, ...] = ()
    """Of an outside server that may run it."""
    pull: Pull | None = None
    """Set by placement, for one attempt. So are the next two, which `Submit` explains."""
    is_prefill_leg: bool = False
    handoff: bytes = b""
    stake: Stake | None = None
    """Its tenant's."""
    parts: Parts | None = None
    """None unless it is a chat."""

    @property
    def tokens(self) -> int:
        return len(self.token_ids) // ID_BYTES

    @property
    def reusable_tokens(self) -> int:
        """The length to give the hit rule. A scored token needs the one before it to run, like a new token."""
        if self.skips_cache:
            return 1
        return self.tokens if self.score_from is None else self.score_from

    def missing_on(self, member: Member) -> str | None:
        """What the worker lacks to run this prompt, length aside."""
        if self.adapter and member.adapter_digest(self.adapter) is None:
            return "adapter"
        if member.only_prefills != self.is_prefill_leg or (self.is_prefill_leg and not member.takes_handoffs):
            return "role for it"
        if self.forward and not member.forwards:
            return Capability.FORWARD
        if not self.forward and not member.runs_token_ids:
            return "way to run token ids"
        if self.is_resumed and not member.resumes_replies:
            return "way to carry on a reply"
        if self.least_version and is_older(member.version, self.least_version):
            return NEWER_SERVER
        if self.sampling.server_fields and Capability.SERVER_FIELDS not in member.capabilities:
            return Capability.SERVER_FIELDS
        if self.sampling.logprobs is not None and Capability.LOGPROBS not in member.capabilities:
            return Capability.LOGPROBS
        return Capability.GRAMMAR if self.sampling.grammar and Capability.GRAMMAR not in member.capabilities else None

    def fit_on(self, member: Member, delivered_tokens: int = 0) -> Fit:
        """How well the worker can run this prompt. `Fit.NONE` also if it lacks something."""
        if self.missing_on(member):
            return Fit.NONE
        max_tokens = self.sampling.max_tokens
        tokens = 1 if self.is_pooling else self.tokens
        return fit_of(tokens, max_tokens, member.context_tokens, member.cache_tokens, delivered_tokens)


class Relaying(Struct, frozen=True):
    """What must be known of a forwarded request to relay its reply."""

    api: str
    is_streamed: bool
    choices: int = 1
    hides_usage: bool = False
    """Whether the stream has a chunk of usage only because we asked for one. So too for the next two."""
    hides_running_usage: bool = False
    hides_ids: bool = False


class ForwardedPrompt(Struct, frozen=True):
    """The prompt of a request that goes whole to a server."""

    prompt: Prompt
    is_placed_by_messages: bool
    """If not, the prompt's ids are the very ones that the server will run."""
    relaying: Relaying
