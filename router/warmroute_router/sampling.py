"""Checks a request's sampling options and fills in the model's defaults."""

import math
from dataclasses import replace
from typing import NoReturn

import msgspec

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, StartError
from warmroute_proto.jobs import Sampling
from warmroute_router.request import SamplingOptions

MAX_SAMPLES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024

_DEFAULTS = Sampling(max_tokens=128, temperature=1.0, top_p=1.0, top_k=0)
_GENERATION_CONFIG_NAMES = {
    "max_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
}


class SamplingRules:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._vocab_size = checkpoint.vocab_size
        self._eos_token_ids = checkpoint.eos_token_ids
        self._defaults = _DEFAULTS
        config = checkpoint.generation_config
        given = {ours: config.get(theirs) for ours, theirs in _GENERATION_CONFIG_NAMES.items()}
        try:
            self._defaults = self._with_numbers(msgspec.convert(given, SamplingOptions))
        except (InvalidRequestError, msgspec.ValidationError) as error:
            raise StartError(f"{checkpoint.folder / 'generation_config.json'} has a bad default: {error}") from None

    def resolve(self, options: SamplingOptions) -> tuple[Sampling, int]:
        """The settings, with the seed still to be set, and the number of samples. Raises InvalidRequestError."""
        samples = 1 if options.n is None else options.n
        if not 1 <= samples <= MAX_SAMPLES:
            _refuse("n", f"must be from 1 to {MAX_SAMPLES}, not {samples}")
        self._check_stops(options)
        stop_token_ids = (*options.stop_token_ids, *(() if options.ignore_eos else self._eos_token_ids))
        return replace(self._with_numbers(options), stop=tuple(options.stop), stop_token_ids=stop_token_ids), samples

    def _with_numbers(self, options: SamplingOptions) -> Sampling:
        given = {name: value for name in _GENERATION_CONFIG_NAMES if (value := getattr(options, name)) is not None}
        sampling = replace(self._defaults, **given)
        if sampling.max_tokens < 1:
            _refuse("max_tokens", f"must be at least 1, not {sampling.max_tokens}")
        if not 0 <= sampling.temperature < math.inf:
            _refuse("temperature", f"must be a finite number from 0 up, not {sampling.temperature}")
        if not 0 < sampling.top_p <= 1:
            _refuse("top_p", f"must be above 0 and at most 1, not {sampling.top_p}")
        if sampling.top_k < -1:
            _refuse("top_k", f"must be positive, or 0 or -1 to keep every token, not {sampling.top_k}")
        return replace(sampling, top_k=max(sampling.top_k, 0))

    def _check_stops(self, options: SamplingOptions) -> None:
        if len(options.stop) > MAX_STOP_STRINGS:
            _refuse("stop", f"has {len(options.stop)} strings; the limit is {MAX_STOP_STRINGS}")
        for number, stop in enumerate(options.stop):
            if not 1 <= len(stop) <= MAX_STOP_CHARACTERS:
                _refuse(f"stop[{number}]", f"must have 1 to {MAX_STOP_CHARACTERS} characters, not {len(stop)}")
        if len(options.stop_token_ids) > MAX_STOP_TOKENS:
            _refuse("stop_token_ids", f"has {len(options.stop_token_ids)} ids; the limit is {MAX_STOP_TOKENS}")
        for number, token in enumerate(options.stop_token_ids):
            if not 0 <= token < self._vocab_size:
                _refuse(f"stop_token_ids[{number}]", describe_unknown_token(token, self._vocab_size))


def describe_unknown_token(token: int, vocab_size: int) -> str:
    return f"unknown token id {token}; the model's ids are 0 to {vocab_size - 1}"


def _refuse(field: str, problem: str) -> NoReturn:
    raise InvalidRequestError(f"sampling.{field}: {problem}")
