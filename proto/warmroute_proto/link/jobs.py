"""The values of the worker protocol. A *job* is one prompt, with all its samples, on one worker."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import msgspec

from warmroute_proto.errors import ServingError


class Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Crosses the wire as it is, with its fields in order. wire.py says how they may change."""


class Sampling(Value, frozen=True):
    """Fully resolved: workers apply no defaults, and the router has put EOS among the stop tokens."""

    max_tokens: int
    """With 0 the prompt still runs, and each sample ends with an empty delta."""
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    presence_penalty: float = 0.0
    """Taken off the logit of each token that is in the output so far."""
    frequency_penalty: float = 0.0
    """Taken off once for each time that a token is in the output so far."""
    repetition_penalty: float = 1.0
    """Divides positive logits, and multiplies negative ones, of tokens in the prompt or the output."""
    logit_bias: tuple[tuple[int, float], ...] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens to list beside each token's logprob. None asks for no logprobs."""
    grammar: str = ""
    """An llguidance grammar for the output. Once it allows nothing more, the sample ends with "stop"."""
    keep_special_tokens: bool = False
    """Whether special tokens show in the text."""
    keeps_stop_text: bool = False
    """Whether the stop string or token that ends a sample shows in its text."""
    min_tokens: int = 0
    """Nothing ends a sample before it has this many. Like the next, it needs `Capability.SERVER_FIELDS`."""
    server_fields: tuple[tuple[str, bytes], ...] = ()
    """Names and JSON values that an outside server gets as they are."""
    left_to_server: tuple[str, ...] = ()
    """Fields that an outside server is not sent, since the router lacks the model's defaults. "ignore_eos" is one."""


class Sample(Value, frozen=True):
    index: int
    delivered: bytes = b""
    """Packed ids that another worker has already produced. They count towards `max_tokens`."""


class Forward(Value, frozen=True):
    """An HTTP request for a worker to pass to its vLLM server."""

    target: str
    """The path, with any query."""
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()
    model: str = ""
    """As the body names it."""
    unused: str = ""
    """Keeps the later fields in their places."""
    token_ids: bytes | None = None
    """The router's guess at the ids, packed, or empty if it has none. None if the job's prompt is the very ids."""
    outline_tokens: int = 0
    """The most that the request's outline may have. 0 if the route runs no prompt."""
    outline: bytes | None = None
    """The outline, where the job's prompt is the rendered ids. An older router leaves it to the worker to make."""

    def rendered_ids(self, prompt: bytes) -> bytes:
        return prompt if self.token_ids is None else self.token_ids


class Pull(Value, frozen=True):
    """A peer to take the start of a prompt's KV from. If that fails, the worker computes it."""

    address: str
    """The peer's `Member.pull_address`."""
    tokens: int
    """The hit that the router expects once the pull is done. The worker asks only for what it lacks."""


class Submit(Value, frozen=True, tag=True):
    job_id: int
    prompt: bytes
    """Packed ids."""
    sampling: Sampling
    samples: tuple[Sample, ...] = (Sample(0),)
    cache_key: str = ""
    adapter: str = ""
    """The name of one of the worker's adapters. Its digest enters the block hashes."""
    score_from: int | None = None
    """Report logprobs for the prompt's tokens from this position, which is at least 1, to its end.

    The token before it must run, so the hit is that of a prompt of `score_from` tokens.
    """
    generation_prompt_at: int = 0
    """Where a chat's generation prompt starts, or 0. The next turn may differ from there on."""
    forward: Forward | None = None
    """If given, this is what runs. The rest only describes its load."""
    is_called: bool = False
    """Whether the router calls the server itself. A mirror then only follows the job, by its notes."""
    is_seeded: bool = True
    """Whether the caller chose the seed. If not, an outside server draws its own."""
    priority: int = 0
    """For an outside server's own queue."""
    is_moved: bool = False
    """Whether it was on another worker before."""
    pull: Pull | None = None
    """Only for a worker with `Capability.PULL`."""
    is_prefill_leg: bool = False
    """If so, the server only computes the prompt, and its reply is relayed whole."""
    handoff: bytes = b""
    """What such a leg has said of where the prompt's KV waits."""


class Cancel(Value, frozen=True, tag=True):
    job_id: int


class Stage(IntEnum):
    """How far a call to an outside server has got."""

    ACCEPTED = 1
    PREFILLED = 2
    """Of a job that is not forwarded."""
    ANSWERED = 3
    """The mirror replies with an empty update, once the index has the prompt's blocks."""


class Note(Value, frozen=True, tag=True):
    """Of a job that `is_called`."""

    job_id: int
    stage: Stage


Command = Submit | Cancel | Note


class Count(Value, frozen=True):
    """A worker's one statement of how many prompt tokens it did not compute."""

    cached_tokens: int | None
    """None if the worker cannot know."""
    loaded_tokens: int | None = None
    """The part of those that came from host memory, a disk or a peer. None if the worker cannot know."""


class Score(Value, frozen=True):
    """Logprobs at one position, from the model's own logits: before bias, penalties, grammar and temperature."""

    logprob: float
    """Of the token that stands there."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest token ids with their logprobs, best first."""


class Delta(Value, frozen=True):
    """New output of one sample. A token is sent only once its text is final, so any cut can be resumed."""

    sample: int
    token_ids: tuple[int, ...]
    text: str
    finish_reason: str | None = None
    scores: tuple[Score, ...] = ()
    """One for each token, if logprobs were asked for."""


class Relayed(Value, frozen=True):
    """A piece of the reply to a `Forward`. Only the first has a status and a content type."""

    body: bytes
    status: int = 0
    content_type: str = ""


class Update(Value, frozen=True, tag=True, gc=True):
    """News of one job. The job is over after an error, or once each sample has a finish reason.

    The collector of garbage must see it, since a raised error's traceback can lead back to whoever keeps it.
    """

    job_id: int
    count: Count | None = None
    deltas: tuple[Delta, ...] = ()
    error: ServingError | None = None
    prompt_scores: tuple[Score, ...] = ()
    """For the next prompt tokens from `score_from` on: each once, in order, and all before the first delta."""
    relayed: Relayed | None = None
    """A forwarded job's deltas are empty, and only mark the end of its prefill and its own end."""
    error_field: str = ""
    """The error's `field`. The error itself crosses the wire in a fixed form, which has no room for it."""
    were_ids_stored: bool | None = None
    """At a forwarded job's end, whether the server's events showed the blocks of its ids. None if they cannot tell."""
    ran_at: str = ""
    """The address of another rank of the server, which turns out to run the job. That worker now reports its load."""
    prompt_logprobs: bytes = b""
    """An outside server's JSON for the server field of that name. It comes with the last deltas."""
    retry_after: int | None = None
    """The seconds for which a server that refuses the job asks to be left alone."""
    is_pull_stalled: bool = False
    """Whether the job waits for a pull that does not come. It stays there until the router moves it."""

    @classmethod
    def of_error(cls, job_id: int, error: ServingError) -> Self:
        """This drops the error's traceback and causes, whose frames would keep the job's prompt and buffers."""
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return cls(job_id, error=error, error_field=error.field)


class Load(Value, frozen=True):
    sequences: int = 0
    prefill_tokens: int = 0
    """Prompt tokens that have yet to be computed."""
    context_tokens: int = 0
    """The prompt lengths of all sequences, which decoding reads at every step."""

    def __add__(self, other: Self) -> "Load":
        return Load(
            self.sequences + other.sequences,
            self.prefill_tokens + other.prefill_tokens,
            self.context_tokens + other.context_tokens,
        )

    def __sub__(self, other: Self) -> "Load":
        return Load(
            self.sequences - other.sequences,
            self.prefill_tokens - other.prefill_tokens,
            self.context_tokens - other.context_tokens,
        )


SPEED_FADE_SECONDS = 15.0
"""A worker's timings are forgotten once it has gone so long without a new one."""


@dataclass(frozen=True)
class Speeds:
    """What an engine's steps take. The defaults stand for an 8B model on an H100."""

    step_seconds: float = 6e-3
    prefill_token_seconds: float = 27e-6
    prefill_pair_seconds: float = 1e-9
    """For each prefill token and each token before it."""
    decode_context_seconds: float = 43e-9
    """For each context token of a decoding sequence."""

    @classmethod
    def at_prefill_rate(cls, tokens_per_second: float) -> Self:
        """A guess from one figure, which includes the pairs. The rest keeps the proportions of the defaults."""
        scale = 1 / tokens_per_second / cls.prefill_token_seconds
        return cls(scale * cls.step_seconds, 1 / tokens_per_second, 0.0, scale * cls.decode_context_seconds)

    @classmethod
    def at_slowness(cls, prefill: float, decode: float) -> Self:
        """These many times the defaults' times."""
        return cls(
            decode * cls.step_seconds,
            prefill * cls.prefill_token_seconds,
            prefill * cls.prefill_pair_seconds,
            decode * cls.decode_context_seconds,
        )

    def prefill_seconds(self, start: float, end: float) -> float:
        """For the tokens between two positions of a prompt."""
        return (end - start) * (self.prefill_token_seconds + (start + end) / 2 * self.prefill_pair_seconds)

    def decode_seconds(self, sequences: int, context_tokens: int) -> float:
        """For one step. Each sequence's token is as much arithmetic as a prefill token."""
        return self.step_seconds + sequences * self.prefill_token_seconds + context_tokens * self.decode_context_seconds


class Ailment(Value, frozen=True):
    """Why a server that is up gives no answers."""

    reason: str
    is_asleep: bool = False


class TierGauges(Value, frozen=True):
    """Of one place that a worker loads KV from. Routers learn its speed from how the totals grow."""

    source: str
    """One of "host", "disk" and "peer"."""
    used_tokens: int | None = None
    """None for peers, and if it is not known."""
    loaded_tokens: int = 0
    """Since the worker started."""
    load_seconds: float = 0.0
    """What loading those took. If it stays 0, routers judge the speed by first tokens."""


class Gauges(Value, frozen=True):
    used_tokens: int = 0
    pinned_tokens: int = 0
    prefill_tokens_per_second: float = 0.0
    """0 until the worker has timed a prefill."""
    preemptions: int = 0
    malformed_events: int = 0
    """Of a vLLM server, like the next."""
    ignored_events: int = 0
    drafted_tokens: tuple[int, ...] = ()
    """For each place in a run of drafts, how many were verified since the worker started."""
    accepted_tokens: tuple[int, ...] = ()
    """How many of those stood."""
    speeds: Speeds | None = None
    """None until the worker has timed enough to be compared with others."""
    prefill_slowness: float = 0.0
    """Of an outside server, in place of `speeds`: its times over those of `Speeds()`. 0 if not timed of late."""
    decode_slowness: float = 0.0
    ailment: Ailment | None = None
    tiers: tuple[TierGauges, ...] = ()
    slots: int = 0
    """How many sequences it runs at once, as far as is known. 0 if nothing is."""


class Report(Value, frozen=True, tag=True):
    """A worker's state, as one router needs it."""

    worker_id: bytes
    """The id under which the index lists the worker's blocks now."""
    others: Load
    """The load from every other router. The receiver knows its own share sooner than the worker does."""
    gauges: Gauges
    evicted_blocks: int = 0
    republishes: int = 0
    index_lag_seconds: float = 0.0
