"""Turns a request into prompts that a worker can run, or says what is wrong with it."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Capability, Member
from warmroute_proto.errors import InvalidRequestError, PromptTooLongError, UnknownModelError, quote
from warmroute_proto.link.jobs import Sampling
from warmroute_proto.token_ids import ID_BYTES, count_ids, pack_ids, unpack_ids
from warmroute_router.chat.grammar import write_grammar
from warmroute_router.chat.schemas import json_rule
from warmroute_router.chat.template import ChatTemplate
from warmroute_router.chat.tools import ToolRules, tool_rules
from warmroute_router.dialects import CallFormat, Dialect
from warmroute_router.intake.sampling import SamplingRules, describe_unknown_token
from warmroute_router.loop_budget import spend
from warmroute_router.request import Chat, Content, OutputFormat, PackedIds, Plain, Prompt, Request, Thinking
from warmroute_router.tenants import Tenant
from warmroute_router.text.tokenizer import TextTokenizer

MAX_CHOICES = 16_384
"""Prompts times samples in one request."""

MAX_REQUEST_TOKENS = 2**23
"""In all prompts of one request."""


class Intake:
    """Every method may raise ServingError. `members` are the workers in use."""

    def __init__(self, checkpoint: Checkpoint, served_names: tuple[str, ...]) -> None:
        self.tokenizer = TextTokenizer(checkpoint)
        self.context_tokens = checkpoint.context_tokens
        self._rules = SamplingRules(checkpoint)
        self._template = ChatTemplate(checkpoint, self.tokenizer.added_tokens)
        self._served_names = served_names
        self._vocab_size = checkpoint.vocab_size

    def prepare(self, request: Request, members: Sequence[Member]) -> list[Prompt]:
        adapter = self.find_adapter(request.model, members)
        if not request.prompts:
            raise InvalidRequestError("prompts: give at least one prompt")
        options = request.sampling
        sampling, samples = self._rules.resolve(options)
        if (choices := len(request.prompts) * samples) > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompts: with n={samples} they make {choices} choices; the limit is {MAX_CHOICES}"
            )
        spend(50 * len(request.prompts))
        schema_rule, plain = None, sampling
        if options.json_schema is not None:
            spend()
            schema_rule = json_rule(options.json_schema, "sampling.json_schema")
            grammar = write_grammar(schema_rule, ToolRules(), Thinking.NEVER, Dialect(), {})
            plain = replace(plain, grammar=grammar)
        if self._rules.leaves_length_open(options):
            plain = replace(plain, max_tokens=request.default_max_tokens)

        prompts, key = [], cache_key(request.tenant, request.cache_salt)
        total_tokens = 0
        for number, content in enumerate(request.prompts):
            field = _field_of(number, content)
            if isinstance(content, Chat):
                if options.echo:
                    raise InvalidRequestError("sampling.echo: a chat cannot be echoed; send its token ids")
                is_hybrid = not all(member.layout.is_plain for member in members)
                prompt = self._prepare_chat(field, content, key, sampling, schema_rule, is_hybrid)
            else:
                prompt = self._prepare_plain(field, content, key, plain, request)
            # Without a seed, equal prompts in one request must not give equal output.
            seeded = replace(prompt.sampling, seed=random.getrandbits(63) if options.seed is None else options.seed)
            prompts.append(
                replace(
                    prompt,
                    sampling=seeded,
                    samples=samples,
                    cache_key=key,
                    tenant_name=request.tenant.name,
                    adapter=adapter,
                    priority=request.priority,
                    is_seeded=options.seed is not None,
                )
            )
            self._check_fit(field, prompts[-1], members)
            check_request_tokens(total_tokens := total_tokens + prompt.tokens)
        return prompts

    def tokenize(self, number: int, content: Content, *, add_special_tokens: bool) -> Sequence[int]:
        """The ids that `prepare` would run, also if they are none or somewhat too many."""
        return unpack_ids(self.pack(number, content, None, add_special_tokens=add_special_tokens))

    def pack(
        self, number: int, content: Content, key: str | None, *, add_special_tokens: bool, fits: bool = True
    ) -> bytes:
        """The same, packed. Text is remembered under the cache key, if one is given. vLLM never `fits` a chat."""
        field = _field_of(number, content)
        spend(10)
        if isinstance(content, Chat):
            _spend_on_template(content)
            with _within(field):
                tool_rules(content)
                content, add_special_tokens = self._template.render(content, fits=fits), False
        return self._token_ids(field, content or (), key, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        self._token_ids("token_ids", token_ids)
        return self.tokenizer.decode(token_ids)

    def model_names(self, members: Sequence[Member]) -> list[str]:
        """Ours for the base model, then those of vLLM servers."""
        return list(dict.fromkeys([*self._served_names, *(name for member in members for name in member.served_names)]))

    def context_on(self, members: Sequence[Member]) -> int:
        """A vLLM server may have been given another context than the model's config has."""
        return max((member.context_tokens for member in members), default=self.context_tokens)

    def find_adapter(self, model: str, members: Sequence[Member]) -> str:
        """The adapter that `model` names, or "" for the base model."""
        if not model or model in self._served_names or model in (names := self.model_names(members)):
            return ""
        if model not in (adapters := adapter_names(members)):
            served = ", ".join(map(repr, (*names, *adapters)))
            raise UnknownModelError(f"model: {quote(model)} is not served here; use {served}")
        return model

    def _prepare_plain(
        self,
        field: str,
        content: Plain | None,
        key: str,
        sampling: Sampling,
        request: Request,
    ) -> Prompt:
        token_ids = self._token_ids(field, content, key, request.add_special_tokens) if content else b""
        prompt = Prompt(token_ids, sampling)
        if not request.sampling.echo:
            return prompt
        score_from = request.sampling.score_from or 0
        if not 0 <= score_from <= prompt.tokens:
            raise InvalidRequestError(
                f"sampling.score_from: {score_from} is outside a prompt of {prompt.tokens} tokens"
            )
        return replace(
            prompt,
            echo=content if isinstance(content, str) else self.tokenizer.decode(unpack_ids(token_ids)),
            score_from=None if sampling.logprobs is None else max(score_from, 1),  # Nothing predicts a first token.
        )

    def _prepare_chat(
        self, field: str, chat: Chat, key: str, sampling: Sampling, schema_rule: str | None, is_hybrid: bool
    ) -> Prompt:
        _spend_on_template(chat)
        with _within(field):
            tools, text = tool_rules(chat), self._template.render(chat)
            # Only a worker that keeps some positions and not others has a use for this second rendering.
            opening = self._template.generation_prompt(chat, text) if is_hybrid else ""
            thinking = self._template.thinking_after(chat, text)
            dialect = self._template.dialect(chat)
            grammar = write_grammar(schema_rule, tools, thinking, dialect, self.tokenizer.added_tokens)
            if grammar and chat.continue_final_message:
                raise InvalidRequestError("continue_final_message: enforced output cannot start in mid-message")
        markers = {dialect.call_open: bool(tools.tools), dialect.think_close: thinking is not Thinking.NEVER}
        hides_marker = any(is_used and marker in self.tokenizer.special_tokens for marker, is_used in markers.items())
        token_ids = self._token_ids(field, text, key)
        return Prompt(
            token_ids=token_ids,
            generation_prompt_at=self._tokens_before(opening, token_ids) if opening else 0,
            sampling=replace(
                sampling, grammar=grammar, keep_special_tokens=sampling.keep_special_tokens or hides_marker
            ),
            output_format=OutputFormat(
                thinking,
                {tool.name: tool.parameters for tool in tools.tools},
                reads_bare_calls=not grammar or dialect.calls is CallFormat.BARE_JSON,
                dialect=dialect,
            ),
            grammar_field="sampling.json_schema" if schema_rule else f"{field}.tools",
        )

    def _tokens_before(self, ending: str, token_ids: bytes) -> int:
        """How many of the ids hold nothing of the text's `ending`. If it shares a token, at least one fewer."""
        ending_ids = pack_ids(self.tokenizer.encode(ending, add_special_tokens=False))
        start = max(0, count_ids(token_ids) - count_ids(ending_ids))
        return start if token_ids[start * ID_BYTES :] == ending_ids else max(0, start - 1)

    def _token_ids(
        self,
        field: str,
        content: Plain,
        key: str | None = None,
        add_special_tokens: bool = False,
    ) -> bytes:
        if isinstance(content, PackedIds):
            check_request_tokens(count_ids(content.token_ids))
            if content.largest >= self._vocab_size:
                raise self._unknown_id_error(field, unpack_ids(content.token_ids))
            return content.token_ids
        spend(0.01 * len(content))
        if not isinstance(content, str):
            check_request_tokens(len(content))
            with suppress(ValueError):
                if self._are_known(token_ids := pack_ids(content)):
                    return token_ids
            raise self._unknown_id_error(field, content)
        if self.tokenizer.surely_exceeds(content, self.context_tokens):
            raise PromptTooLongError(
                f"{field}: {len(content)} characters exceed the model's context of {self.context_tokens} tokens"
            )
        try:
            token_ids = self.tokenizer.encode_packed(content, key, add_special_tokens=add_special_tokens)
        except TypeError:
            raise InvalidRequestError(f"{field}: the text holds half of a surrogate pair") from None
        if self.tokenizer.id_count > self._vocab_size and not self._are_known(token_ids):
            raise self._unknown_id_error(field, unpack_ids(token_ids))
        return token_ids

    def _are_known(self, token_ids: bytes) -> bool:
        return bool(np.frombuffer(token_ids, "<u4").max(initial=0) < self._vocab_size)

    def _unknown_id_error(self, field: str, token_ids: Sequence[int]) -> InvalidRequestError:
        at, token = next((at, token) for at, token in enumerate(token_ids) if not 0 <= token < self._vocab_size)
        return InvalidRequestError(f"{field}[{at}]: {describe_unknown_token(token, self._vocab_size)}")

    def _check_fit(self, field: str, prompt: Prompt, members: Sequence[Member]) -> None:
        if not (tokens := prompt.tokens):
            raise InvalidRequestError(f"{field}: the prompt is empty")
        for member in members:
            if tokens < member.max_sequence_tokens and prompt.missing_on(member) is None:
                return
        able = [member for member in members if prompt.missing_on(member) is None]
        if members and not able:
            missing = {prompt.missing_on(member) for member in members}
            if Capability.LOGPROBS in missing:
                raise InvalidRequestError(f"sampling.logprobs: these {members[0].engine} workers have none")
            raise InvalidRequestError(
                f"{prompt.grammar_field}: these {members[0].engine} workers cannot enforce a grammar"
            )
        rooms = {
            "the model's context": self.context_on(able),
            "the largest worker's KV cache": max((member.cache_tokens for member in able), default=None),
        }
        for room, limit in rooms.items():
            if limit is not None and prompt.least_room_tokens > limit:
                output = " and one of output" if prompt.sampling.max_tokens else ""
                raise PromptTooLongError(f"{field}: {prompt.tokens} tokens{output} do not fit {room} of {limit} tokens")


def check_request_tokens(tokens: int) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        raise PromptTooLongError(f"prompts: a request may have {MAX_REQUEST_TOKENS} tokens in all")


def adapter_names(members: Sequence[Member]) -> list[str]:
    return sorted({adapter.name for member in members for adapter in member.adapters})


def cache_key(tenant: Tenant, salt: str) -> str:
    """What stands for a tenant and a salt in hashes and on the way to workers. The salt itself stays here."""
    if not tenant.cache and not salt:
        return ""
    owner = f"tenant\0{tenant.cache}\0" if tenant.cache else ""  # A name has no NUL, so no salt can pose as one.
    return hashlib.sha256(f"{owner}salt\0{salt}".encode()).hexdigest()[:32]


def _spend_on_template(chat: Chat) -> None:
    if chat.tools or chat.template_kwargs or any(map(attrgetter("tool_calls"), chat.messages)):
        spend()
    spend(10 * len(chat.messages) + 0.002 * sum(map(len, map(attrgetter("content"), chat.messages))))


def _field_of(number: int, content: Content) -> str:
    kind = ".text" if isinstance(content, str) else ".chat" if isinstance(content, Chat) else ".token_ids"
    return f"prompts[{number}]{'' if content is None else kind}"


@contextmanager
def _within(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{field}.{error}") from None
