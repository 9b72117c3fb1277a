"""The router's answers as frozen values. Each mirrors a message of router.proto, which documents the fields."""

import dataclasses
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

_Value = TypeVar("_Value")
_Message = TypeVar("_Message", bound=Message)


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    token_id: int
    token: str
    token_bytes: bytes
    logprob: float | None
    top: list["TokenLogprob"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    index: int


@dataclass(frozen=True, slots=True)
class Choice:
    index: int
    prompt_index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: list[TokenLogprob]
    reasoning: str
    tool_calls: list[ToolCall]


@dataclass(frozen=True, slots=True)
class PromptUsage:
    prompt_tokens: int
    cached_tokens: int | None
    predicted_cached_tokens: int
    worker: str
    loaded_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cached_tokens: int | None
    prompts: list[PromptUsage]


@dataclass(frozen=True, slots=True)
class Generation:
    choices: list[Choice]
    usage: Usage


@dataclass(frozen=True, slots=True)
class GenerationChunk:
    """One message of a stream. Only the last has `usage`."""

    choices: list[Choice]
    usage: Usage | None


@dataclass(frozen=True, slots=True)
class Price:
    total_seconds: float
    queue_seconds: float
    prefill_seconds: float
    decode_seconds: float
    eviction_seconds: float
    load_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class WorkerMatch:
    worker: str
    matched_tokens: int
    predicted_cached_tokens: int
    price: Price | None
    reason: str
    host_tokens: int = 0
    disk_tokens: int = 0
    pulled_tokens: int = 0
    pull_from: str = ""


@dataclass(frozen=True, slots=True)
class PromptExplanation:
    prompt_tokens: int
    worker: str
    workers: list[WorkerMatch]
    prefill_worker: str = ""


@dataclass(frozen=True, slots=True)
class Explanation:
    policy: str
    prompts: list[PromptExplanation]


@dataclass(frozen=True, slots=True)
class PastPrompt:
    prompt_tokens: int
    cached_tokens: int | None
    worker: str
    miss_reason: str | None
    lost_tokens: int
    changed_block: int | None
    changed_message: str | None
    reason: str


@dataclass(frozen=True, slots=True)
class PastRequest:
    id: str
    time: str
    key_name: str | None
    model: str | None
    outcome: str
    prompts: list[PastPrompt]


@dataclass(frozen=True, slots=True)
class DraftStatus:
    method: str
    cache_mode: str
    drafted_tokens: int
    accepted_tokens: int
    acceptance_rate: float
    mean_acceptance_length: float
    acceptance_per_position: list[float]


@dataclass(frozen=True, slots=True)
class VllmStatus:
    cache_known_from: str
    placed_by_messages: list[str]
    malformed_events: int
    ignored_events: int
    notes: list[str]
    hints: list[str]


@dataclass(frozen=True, slots=True)
class TierStatus:
    name: str
    capacity_tokens: int | None
    used_tokens: int | None
    loaded_tokens: int
    tokens_per_second: float | None
    gb_per_second: float | None


@dataclass(frozen=True, slots=True)
class WorkerStatus:
    name: str
    model: str
    address: str
    engine: str
    device: str
    in_flight: int
    queued_prefill_tokens: int
    block_size: int
    context_tokens: int
    prefix_caching: bool
    kv_cache_tokens: int
    kv_used_tokens: int
    kv_pinned_tokens: int
    prefill_tokens_per_second: float
    preemptions: int
    adapters: list[str]
    cache_groups: list[str]
    hit_step_tokens: int
    draft: DraftStatus | None
    vllm: VllmStatus | None
    state: str = "serving"
    state_reason: str = ""
    served_as: str = ""
    tiers: list[TierStatus] = dataclasses.field(default_factory=list)


@dataclass(frozen=True, slots=True)
class LostWorker:
    name: str
    served_as: str
    address: str
    time: str
    seconds_ago: float
    reason: str
    was_drained: bool


@dataclass(frozen=True, slots=True)
class Totals:
    prompts: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    predicted_cached_tokens: int = 0
    mispredictions: int = 0
    placed_by_messages: int = 0
    unchecked_prompts: int = 0
    untold_prompt_tokens: int = 0


@dataclass(frozen=True, slots=True)
class ModelStatus:
    name: str
    aliases: list[str]
    workers: int
    waiting_prompts: int
    backlog_seconds: float
    totals: Totals


@dataclass(frozen=True, slots=True)
class TenantTotals:
    name: str
    requests: int = 0
    limited_requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Status:
    cluster: str
    models: list[str]
    policy: str
    index_reachable: bool
    workers: list[WorkerStatus]
    totals: Totals
    adapters: list[str]
    waiting_prompts: int = 0
    by_model: list[ModelStatus] = dataclasses.field(default_factory=list)
    tenants: list[TenantTotals] = dataclasses.field(default_factory=list)
    lost_workers: list[LostWorker] = dataclasses.field(default_factory=list)


def to_message(value: object, kind: type[_Message]) -> _Message:
    return kind(**msgspec.to_builtins(value, builtin_types=(bytes,)))


def from_message(message: Message, kind: type[_Value]) -> _Value:
    """An unset optional field becomes None. Protobuf alone would read an unknown count as 0."""
    return msgspec.convert(_to_builtins(message), kind)


def to_json(value: object) -> bytes:
    return msgspec.json.encode(value)


def _to_builtins(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = [_to_builtins(item) for item in value] if field.message_type else list(value)
        elif field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type:
            value = _to_builtins(value)
        fields[field.name] = value
    return fields
