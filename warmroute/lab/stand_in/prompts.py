"""Turns the bodies that vLLM takes into jobs for our engine."""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec
from jinja2 import TemplateError

from warmroute.lab.stand_in.conversations import Conversation, Json
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, one_line
from warmroute_proto.link.jobs import Sample, Sampling, Submit
from warmroute_proto.token_ids import pack_ids

_REMEMBERED_PIECES = 2**14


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
        self._tokenizer = checkpoint.load_tokenizer()
        self._templates = checkpoint.chat_templates()
        self._special_tokens = checkpoint.special_tokens()
        self._eos_token_ids = checkpoint.eos_token_ids
        self._context_tokens = checkpoint.context_tokens
        self._vocab_size = checkpoint.vocab_size
        self._preamble = self._encode(preamble)
        self._encode_piece = lru_cache(_REMEMBERED_PIECES)(self._encode)
        added = [re.escape(token.content) for token in self._tokenizer.get_added_tokens_decoder().values()]
        self._piece_starts = re.compile(f"(?={'|'.join(added)})") if remembers_text and added else None
        if self._templates:
            from transformers.utils.chat_template_utils import render_jinja_template  # It is slow to import.

            self._render_template: Callable[..., Any] = render_jinja_template

    def plain(self, fields: Json) -> Sequence[int]:
        prompt: str | list[int] = msgspec.convert(fields.get("prompt"), str | list[int])
        if isinstance(prompt, str):
            return self._encode(prompt, add_special_tokens=fields.get("add_special_tokens", True))
        if prompt and not 0 <= min(prompt) <= max(prompt) < self._vocab_size:
            raise InvalidRequestError("a token id is out of vocabulary")
        return prompt

    def chat(self, fields: Json, read: Callable[[Json], Conversation]) -> Sequence[int]:
        if given_ids := msgspec.convert(fields.get("kv_transfer_params", {}), _Transfer).prompt_token_ids:
            return given_ids
        try:
            text = self._render(read(fields), fields)
            if self._piece_starts is None:
                return [*self._preamble, *self._encode(text)]
            return [*self._preamble, *chain.from_iterable(map(self._encode_piece, self._piece_starts.split(text)))]
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError, TemplateError) as error:
            raise InvalidRequestError(f"cannot render the request: {one_line(error)}") from None

    def _render(self, conversation: Conversation, fields: Json) -> str:
        messages, tools, effort = conversation
        source = self._templates["tool_use" if tools and "tool_use" in self._templates else "default"]
        if "developer" not in source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        names: Json = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        names |= self._special_tokens | fields.get("chat_template_kwargs", {})
        names["add_generation_prompt"] = fields.get("add_generation_prompt", True)
        names["continue_final_message"] = fields.get("continue_final_message", False)
        return str(self._render_template([messages], tools or None, chat_template=source, **names)[0][0])

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def submit(self, fields: Json, token_ids: Sequence[int], adapter: str, default_tokens: int | None) -> Submit:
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
