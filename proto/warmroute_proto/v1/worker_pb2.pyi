from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Commands(_message.Message):
    __slots__ = ("commands", "proof")
    COMMANDS_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    commands: _containers.RepeatedCompositeFieldContainer[Command]
    proof: bytes
    def __init__(self, commands: _Optional[_Iterable[_Union[Command, _Mapping]]] = ..., proof: _Optional[bytes] = ...) -> None: ...

class Command(_message.Message):
    __slots__ = ("submit", "cancel")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    submit: Submit
    cancel: Cancel
    def __init__(self, submit: _Optional[_Union[Submit, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("job_id", "prompt", "cache_key", "sampling", "samples", "adapter", "score_from", "forward", "generation_prompt_at")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CACHE_KEY_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SCORE_FROM_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    GENERATION_PROMPT_AT_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    prompt: bytes
    cache_key: str
    sampling: Sampling
    samples: _containers.RepeatedCompositeFieldContainer[Sample]
    adapter: str
    score_from: int
    forward: Forward
    generation_prompt_at: int
    def __init__(self, job_id: _Optional[int] = ..., prompt: _Optional[bytes] = ..., cache_key: _Optional[str] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., samples: _Optional[_Iterable[_Union[Sample, _Mapping]]] = ..., adapter: _Optional[str] = ..., score_from: _Optional[int] = ..., forward: _Optional[_Union[Forward, _Mapping]] = ..., generation_prompt_at: _Optional[int] = ...) -> None: ...

class Forward(_message.Message):
    __slots__ = ("target", "body", "headers", "model", "shape", "token_ids", "outline")
    class HeadersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TARGET_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTLINE_FIELD_NUMBER: _ClassVar[int]
    target: str
    body: bytes
    headers: _containers.ScalarMap[str, str]
    model: str
    shape: str
    token_ids: bytes
    outline: bytes
    def __init__(self, target: _Optional[str] = ..., body: _Optional[bytes] = ..., headers: _Optional[_Mapping[str, str]] = ..., model: _Optional[str] = ..., shape: _Optional[str] = ..., token_ids: _Optional[bytes] = ..., outline: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "stop_token_ids", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "logprobs", "grammar", "keep_special_tokens")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    KEEP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    logprobs: int
    grammar: str
    keep_special_tokens: bool
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., logprobs: _Optional[int] = ..., grammar: _Optional[str] = ..., keep_special_tokens: _Optional[bool] = ...) -> None: ...

class Sample(_message.Message):
    __slots__ = ("index", "delivered")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    index: int
    delivered: bytes
    def __init__(self, index: _Optional[int] = ..., delivered: _Optional[bytes] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("job_id",)
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    def __init__(self, job_id: _Optional[int] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("member", "updates", "report", "proof", "draining")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    member: bytes
    updates: _containers.RepeatedCompositeFieldContainer[Update]
    report: Report
    proof: bytes
    draining: bool
    def __init__(self, member: _Optional[bytes] = ..., updates: _Optional[_Iterable[_Union[Update, _Mapping]]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., proof: _Optional[bytes] = ..., draining: _Optional[bool] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("job_id", "count", "deltas", "error", "prompt_scores", "relayed")
    JOB_ID_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DELTAS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    job_id: int
    count: Count
    deltas: _containers.RepeatedCompositeFieldContainer[Delta]
    error: Error
    prompt_scores: _containers.RepeatedCompositeFieldContainer[Score]
    relayed: Relayed
    def __init__(self, job_id: _Optional[int] = ..., count: _Optional[_Union[Count, _Mapping]] = ..., deltas: _Optional[_Iterable[_Union[Delta, _Mapping]]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., prompt_scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ..., relayed: _Optional[_Union[Relayed, _Mapping]] = ...) -> None: ...

class Relayed(_message.Message):
    __slots__ = ("body", "status", "content_type")
    BODY_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    body: bytes
    status: int
    content_type: str
    def __init__(self, body: _Optional[bytes] = ..., status: _Optional[int] = ..., content_type: _Optional[str] = ...) -> None: ...

class Count(_message.Message):
    __slots__ = ("cached_tokens",)
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    def __init__(self, cached_tokens: _Optional[int] = ...) -> None: ...

class Delta(_message.Message):
    __slots__ = ("sample", "token_ids", "text", "finish_reason", "scores")
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    sample: int
    token_ids: bytes
    text: str
    finish_reason: str
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, sample: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., text: _Optional[str] = ..., finish_reason: _Optional[str] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("logprob", "top_ids", "top_logprobs")
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "http_status")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    HTTP_STATUS_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    http_status: int
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ..., http_status: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("worker_id", "others", "gauges", "evicted_blocks", "republishes", "index_lag_seconds")
    WORKER_ID_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    GAUGES_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    REPUBLISHES_FIELD_NUMBER: _ClassVar[int]
    INDEX_LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    worker_id: bytes
    others: Load
    gauges: Gauges
    evicted_blocks: int
    republishes: int
    index_lag_seconds: float
    def __init__(self, worker_id: _Optional[bytes] = ..., others: _Optional[_Union[Load, _Mapping]] = ..., gauges: _Optional[_Union[Gauges, _Mapping]] = ..., evicted_blocks: _Optional[int] = ..., republishes: _Optional[int] = ..., index_lag_seconds: _Optional[float] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("sequences", "prefill_tokens", "context_tokens")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    prefill_tokens: int
    context_tokens: int
    def __init__(self, sequences: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., context_tokens: _Optional[int] = ...) -> None: ...

class Gauges(_message.Message):
    __slots__ = ("used_tokens", "pinned_tokens", "prefill_tokens_per_second", "preemptions", "malformed_events", "ignored_events", "drafted_tokens", "accepted_tokens", "speeds")
    USED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PINNED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    MALFORMED_EVENTS_FIELD_NUMBER: _ClassVar[int]
    IGNORED_EVENTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SPEEDS_FIELD_NUMBER: _ClassVar[int]
    used_tokens: int
    pinned_tokens: int
    prefill_tokens_per_second: float
    preemptions: int
    malformed_events: int
    ignored_events: int
    drafted_tokens: _containers.RepeatedScalarFieldContainer[int]
    accepted_tokens: _containers.RepeatedScalarFieldContainer[int]
    speeds: Speeds
    def __init__(self, used_tokens: _Optional[int] = ..., pinned_tokens: _Optional[int] = ..., prefill_tokens_per_second: _Optional[float] = ..., preemptions: _Optional[int] = ..., malformed_events: _Optional[int] = ..., ignored_events: _Optional[int] = ..., drafted_tokens: _Optional[_Iterable[int]] = ..., accepted_tokens: _Optional[_Iterable[int]] = ..., speeds: _Optional[_Union[Speeds, _Mapping]] = ...) -> None: ...

class Speeds(_message.Message):
    __slots__ = ("step_seconds", "prefill_token_seconds", "prefill_pair_seconds", "decode_context_seconds")
    STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_PAIR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_CONTEXT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    step_seconds: float
    prefill_token_seconds: float
    prefill_pair_seconds: float
    decode_context_seconds: float
    def __init__(self, step_seconds: _Optional[float] = ..., prefill_token_seconds: _Optional[float] = ..., prefill_pair_seconds: _Optional[float] = ..., decode_context_seconds: _Optional[float] = ...) -> None: ...
