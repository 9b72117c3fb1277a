"""Turns the bodies that vLLM takes into jobs for our engine."""

import hashlib
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.jobs import Sample, Sampling, Submit
from warmroute_proto.token_ids import pack_ids, unpack_ids
from warmroute_router.apis.chats import Fields
from warmroute_router.intake.prompts import Intake
from warmroute_router.request import Chat, Request

_IMAGE_TYPES = ("image", "image_url", "input_image")
_ROLES = ("system", "developer", "user", "assistant", "tool")


class _Options(msgspec.Struct):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    logit_bias: dict[int, float] = {}
    logprobs: int | bool = False
    echo: bool = False
    cache_salt: str = ""
    structured_outputs: dict[str, str] = {}


class _Transfer(msgspec.Struct):
    prompt_token_ids: list[int] = []


class PromptReader:
    """Every method may raise InvalidRequestError or msgspec.ValidationError."""

    def __init__(self, checkpoint: Checkpoint, preamble: str, *, remembers_text: bool) -> None:
        self._text_key = "" if remembers_text else None
        self._intake = Intake(checkpoint, ())
        self._eos_token_ids = checkpoint.eos_token_ids
        self._context_tokens = checkpoint.context_tokens
        self._preamble = self._intake.tokenizer.encode(preamble, add_special_tokens=False)

    def plain(self, fields: Fields) -> Sequence[int]:
        prompt: str | list[int] = msgspec.convert(fields.get("prompt"), str | list[int])
        return self._intake.tokenize(Request([prompt], add_special_tokens=fields.get("add_special_tokens", True)))[0]

    def chat(self, fields: Fields, convert: Callable[[Fields], Chat]) -> Sequence[int]:
        """vLLM takes more than our templates do, so images, roles and efforts are first made harmless."""
        if given_ids := msgspec.convert(fields.get("kv_transfer_params", {}), _Transfer).prompt_token_ids:
            return given_ids
        chat = convert(_with_images_as_text(fields))
        messages = [message if message.role in _ROLES else replace(message, role="user") for message in chat.messages]
        chat = replace(chat, messages=messages, reasoning_effort="")
        token_ids = self._intake.pack(0, chat, self._text_key, add_special_tokens=False, fits=False)
        return [*self._preamble, *unpack_ids(token_ids)]

    def submit(self, fields: Fields, token_ids: Sequence[int], adapter: str, default_tokens: int | None) -> Submit:
        options = msgspec.convert(fields, _Options, str_keys=True)
        max_tokens = options.max_completion_tokens or options.max_output_tokens or options.max_tokens or default_tokens
        if len(token_ids) + (max_tokens or 1) > self._context_tokens:
            raise InvalidRequestError(
                f"This model's maximum context length is {self._context_tokens} tokens, and the request needs more."
            )
        logprobs = None if isinstance(options.logprobs, bool) else options.logprobs
        sampling = Sampling(
            max_tokens=max_tokens or self._context_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            top_k=max(options.top_k, 0),
            seed=secrets.randbits(63) if options.seed is None else options.seed,
            stop=(options.stop,) if isinstance(options.stop, str) else tuple(options.stop),
            stop_token_ids=(*options.stop_token_ids, *(() if options.ignore_eos else self._eos_token_ids)),
            logit_bias=tuple(options.logit_bias.items()),
            logprobs=logprobs,
            grammar=options.structured_outputs.get("grammar", ""),
        )
        samples = tuple(Sample(index) for index in range(options.n))
        score_from = 1 if options.echo and logprobs is not None else None
        return Submit(0, pack_ids(token_ids), sampling, samples, options.cache_salt, adapter, score_from)


def _with_images_as_text(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_images_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") in _IMAGE_TYPES:
        return {"type": "text", "text": f"<image {hashlib.sha256(json.dumps(value).encode()).hexdigest()}>"}
    return {key: _with_images_as_text(item) for key, item in value.items()}
