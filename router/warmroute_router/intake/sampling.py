"""Checks a request's sampling options and fills in the model's defaults."""

import math
from collections.abc import Collection
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, StartError
from warmroute_proto.link.jobs import Sampling
from warmroute_router.request import SamplingOptions

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20

_NO_LIMIT = 2**31

_NUMBERS = (
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class SamplingRules:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocab_size = checkpoint.vocab_size
        self._eos_token_ids = checkpoint.eos_token_ids
        self._lacks_defaults = checkpoint.is_blank
        config = checkpoint.generation_config
        given = {name: config.get(name) for name in _NUMBERS} | {"max_tokens": config.get("max_new_tokens")}
        if config.get("do_sample") is False:
            given["temperature"] = 0
        self._configures_max_tokens = given["max_tokens"] is not None
        self._defaults = Sampling(max_tokens=_NO_LIMIT, temperature=1.0)
        try:
            self._defaults = self._with_numbers(msgspec.convert(given, SamplingOptions), _NO_LIMIT)
        except (InvalidRequestError, msgspec.ValidationError) as error:
            raise StartError(f"{checkpoint.folder / 'generation_config.json'} has a bad default: {error}") from None

    def resolve(self, options: SamplingOptions, context_tokens: int, *, on_servers: bool) -> tuple[Sampling, int]:
        """The settings, with the seed, the grammar and server fields still to be set, and the number of samples.

        Raises InvalidRequestError.
        """
        samples = 1 if options.n is None else options.n
        if not 1 <= samples <= MAX_SAMPLES:
            _refuse("n", f"must be from 1 to {MAX_SAMPLES}, not {samples}")
        if options.seed is not None and not -(2**63) <= options.seed < 2**63:
            _refuse("seed", "must fit a signed 64-bit integer")
        most_logprobs = self._vocab_size if on_servers else MAX_TOP_LOGPROBS  # A server has a limit of its own.
        if options.logprobs is not None and not 0 <= options.logprobs <= most_logprobs:
            _refuse("logprobs", f"must be from 0 to {most_logprobs}, not {options.logprobs}")
        if options.min_tokens and not 0 < options.min_tokens <= (options.max_tokens or _NO_LIMIT):
            _refuse("min_tokens", f"must be from 0 to max_tokens, not {options.min_tokens}")
        if options.score_from is not None and (not options.echo or options.logprobs is None):
            _refuse("score_from", "needs echo and logprobs")
        if options.stop or options.stop_token_ids or options.logit_bias:
            self._check_lists(options)
        sampling = replace(
            self._with_numbers(options, context_tokens),
            stop=tuple(options.stop),
            stop_token_ids=(*options.stop_token_ids, *(() if options.ignore_eos else self._eos_token_ids)),
            logit_bias=tuple(sorted(options.logit_bias.items())),
            logprobs=options.logprobs,
            keep_special_tokens=options.keep_special_tokens,
            keeps_stop_text=options.keeps_stop_text,
            min_tokens=options.min_tokens,
        )
        if self._lacks_defaults:
            unset = [name for name in _NUMBERS if name != "max_tokens" and getattr(options, name) is None]
            sampling = replace(sampling, left_to_server=(*unset, *(() if options.ignore_eos else ("ignore_eos",))))
        return sampling, samples

    def leaves_length_open(self, options: SamplingOptions) -> bool:
        """Whether `resolve` found no `max_tokens` anywhere, and took the context's length."""
        return options.max_tokens is None and not self._configures_max_tokens

    def _with_numbers(self, options: SamplingOptions, context_tokens: int) -> Sampling:
        given = {name: value for name in _NUMBERS if (value := getattr(options, name)) is not None}
        sampling = replace(self._defaults, **given)
        if sampling.max_tokens < (0 if options.echo else 1):
            _refuse("max_tokens", f"must be at least 1, or 0 with echo, not {sampling.max_tokens}")
        if not 0 <= sampling.temperature < math.inf:
            _refuse("temperature", f"must be a finite number from 0 up, not {sampling.temperature}")
        if not 0 < sampling.top_p <= 1:
            _refuse("top_p", f"must be above 0 and at most 1, not {sampling.top_p}")
        if sampling.top_k < -1:
            _refuse("top_k", f"must be positive, or 0 or -1 to keep every token, not {sampling.top_k}")
        for name in ("presence_penalty", "frequency_penalty"):
            if not -2 <= getattr(sampling, name) <= 2:
                _refuse(name, f"must be from -2 to 2, not {getattr(sampling, name)}")
        if not 0.01 <= sampling.repetition_penalty <= 100:
            _refuse("repetition_penalty", f"must be from 0.01 to 100, not {sampling.repetition_penalty}")
        top_k = sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0
        return replace(sampling, top_k=top_k, max_tokens=min(sampling.max_tokens, context_tokens))

    def _check_lists(self, options: SamplingOptions) -> None:
        if len(options.stop) > MAX_STOP_STRINGS:
            _refuse("stop", f"has {len(options.stop)} strings; the limit is {MAX_STOP_STRINGS}")
        for number, stop in enumerate(options.stop):
            if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                _refuse(f"stop[{number}]", f"must have 1 to {MAX_STOP_CHARACTERS} characters, not {len(stop)}")
        self._check_tokens("stop_token_ids", options.stop_token_ids)
        self._check_tokens("logit_bias", options.logit_bias)
        for token, bias in options.logit_bias.items():
            if not -100 <= bias <= 100:
                _refuse("logit_bias", f"must be from -100 to 100, not {bias} for token {token}")

    def _check_tokens(self, field: str, token_ids: Collection[int]) -> None:
        if len(token_ids) > MAX_LISTED_TOKENS:
            _refuse(field, f"has {len(token_ids)} ids; the limit is {MAX_LISTED_TOKENS}")
        for token in token_ids:
            if not 0 <= token < self._vocab_size:
                _refuse(field, describe_unknown_token(token, self._vocab_size))


def describe_unknown_token(token: int, vocab_size: int) -> str:
    return f"unknown token id {token}; the model's ids are 0 to {vocab_size - 1}"


def _refuse(field: str, problem: str) -> NoReturn:
    raise InvalidRequestError(problem, field=f"sampling.{field}")
