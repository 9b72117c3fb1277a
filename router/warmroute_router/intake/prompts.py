"""Turns a request into prompts that a worker can run, or says what is wrong with it."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from msgspec.structs import replace

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import Capability, Member
from warmroute_proto.errors import InvalidRequestError, PromptTooLongError
from warmroute_proto.link.fit import fit_of
from warmroute_proto.link.jobs import Sampling
from warmroute_proto.token_ids import ID_BYTES, count_ids, pack_ids
from warmroute_router.apis.known_items import KnownItems
from warmroute_router.chat.grammar import write_grammar
from warmroute_router.chat.schemas import json_rule
from warmroute_router.chat.template import ChatTemplate
from warmroute_router.chat.tools import ToolRules, tool_rules
from warmroute_router.dialects import CallFormat, Dialect
from warmroute_router.errands import stop_if_abandoned
from warmroute_router.intake.findings import Findings
from warmroute_router.intake.refusals import refuse_fields_of_kinds
from warmroute_router.intake.sampling import SamplingRules, describe_unknown_token
from warmroute_router.intake.server_fields import encode_server_fields, take_server_fields
from warmroute_router.intake.truncation import MAX_UNCUT_TOKENS, truncate
from warmroute_router.request import (
    NEWER_SERVER,
    ONLY_WHOLE_REQUESTS,
    Chat,
    Content,
    OutputFormat,
    PackedIds,
    Parts,
    Plain,
    Prompt,
    Request,
    Thinking,
    Truncation,
)
from warmroute_router.tenants import Tenant
from warmroute_router.text.tokenizer import MISSING, TextTokenizer
from warmroute_servers.vllm.versions import SURVIVES_GRAMMARS, spell

MAX_CHOICES = 16_384
"""Prompts times samples in one request."""

MAX_REQUEST_TOKENS = 2**23
"""In all prompts of one request."""

_FEW_MESSAGES = 2**16


class Intake:
    """Checks, renders and tokenizes the requests of one model.

    Every method may raise ServingError. `members` are the model's workers.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        served_names: tuple[str, ...],
        workers: Callable[[], Sequence[Member]] = tuple,
        load_tokenizer: Callable[[Checkpoint], TextTokenizer] = TextTokenizer.load,
    ) -> None:
        """`workers` gives the members, for the methods that are not given them."""
        self._workers = workers
        self.tokenizer = load_tokenizer(checkpoint)
        self.items = KnownItems()
        self.findings = Findings()
        self.context_tokens = checkpoint.context_tokens
        self._rules = SamplingRules(checkpoint)
        self._template = ChatTemplate(checkpoint, self.tokenizer.added_tokens)
        self._served_names = served_names
        self._vocab_size = checkpoint.vocab_size

    def prepare(self, request: Request, members: Sequence[Member]) -> list[Prompt]:
        adapter = self.adapter_of(request.model, members)
        if not request.prompts:
            raise InvalidRequestError("give at least one prompt", field="prompts")
        options = request.sampling
        on_servers = take_server_fields(members)
        if options.server_fields:
            refuse_fields_of_kinds(options.server_fields, members)
        sampling, samples = self._rules.resolve(options, self.context_on(members), on_servers=on_servers)
        choices = len(request.prompts) * samples
        if choices > MAX_CHOICES:
            raise InvalidRequestError(
                f"with n={samples} they make {choices} choices; the limit is {MAX_CHOICES}", field="prompts"
            )
        plain, schema_rule = _with_enforcement(sampling, request, on_servers=on_servers)
        if self._rules.leaves_length_open(options):
            plain = replace(plain, max_tokens=request.default_max_tokens)

        key = cache_key(request.tenant, request.cache_salt)
        prompts = []
        total_tokens = 0
        for number, content in enumerate(request.prompts):
            stop_if_abandoned()
            field = _field_of(number, content)
            if isinstance(content, Chat):
                if options.echo:
                    raise InvalidRequestError("a chat cannot be echoed; send its token ids", field="sampling.echo")
                is_hybrid = not all(member.layout.is_plain for member in members)
                prompt = self._prepare_chat(field, content, key, sampling, schema_rule, is_hybrid)
                if on_servers and schema_rule and prompt.sampling.grammar == _grammar_of(schema_rule):
                    as_schema = replace(prompt.sampling, grammar="", server_fields=plain.server_fields)
                    prompt = replace(prompt, sampling=as_schema)
            else:
                prompt = self._prepare_plain(field, content, key, plain, request)
            is_scored = (prompt.score_from or prompt.tokens) < prompt.tokens
            # Without a seed, equal prompts in one request must not give equal output.
            seeded = replace(prompt.sampling, seed=random.getrandbits(63) if options.seed is None else options.seed)
            prompts.append(
                replace(
                    prompt,
                    sampling=seeded,
                    samples=samples,
                    cache_key=key,
                    adapter=adapter,
                    priority=request.tenant.allowed_priority(request.priority),
                    stake=request.tenant.stake,
                    is_seeded=options.seed is not None,
                    has_server_text=self.tokenizer.is_missing,
                    skips_cache=on_servers and (is_scored or "prompt_logprobs" in options.server_fields),
                    least_version=SURVIVES_GRAMMARS if seeded.grammar else (),
                )
            )
            self._check_fit(field, prompts[-1], members)
            total_tokens += prompt.tokens
            _check_request_tokens(total_tokens)
        return prompts

    def tokenize(self, request: Request) -> list[bytes]:
        """The ids that `prepare` would run, also if they are none or somewhat too many."""
        prompts = []
        total_tokens = 0
        for number, content in enumerate(request.prompts):
            stop_if_abandoned()
            if request.truncation and content and not isinstance(content, Chat):
                token_ids, _ = self._cut_ids(_field_of(number, content), content, None, request, request.truncation)
            else:
                token_ids = self.pack(number, content, None, add_special_tokens=request.add_special_tokens)
            total_tokens += count_ids(token_ids)
            _check_request_tokens(total_tokens)
            prompts.append(token_ids)
        return prompts

    def pack(
        self, number: int, content: Content, key: str | None, *, add_special_tokens: bool, fits: bool = True
    ) -> bytes:
        """One prompt's ids. Text is remembered under the cache key, if one is given. vLLM never `fits` a chat."""
        field = _field_of(number, content)
        if isinstance(content, Chat):
            self._check_message_count(field, content)
            with _within(field):
                if fits:
                    tool_rules(content)
                text = self._template.render(content, fits=fits)
            return self._token_ids(field, text, key)
        return self._token_ids(field, content or (), key, add_special_tokens)

    def detokenize(self, token_ids: Sequence[int] | PackedIds) -> str:
        if self.tokenizer.is_missing:
            raise InvalidRequestError(f"{MISSING}; ask one of its servers", field="token_ids")
        return self.tokenizer.decode_packed(self._token_ids("token_ids", token_ids))

    def model_names(self, members: Sequence[Member]) -> list[str]:
        """Ours for the base model, then those of vLLM servers."""
        return list(dict.fromkeys([*self._served_names, *(name for member in members for name in member.served_names)]))

    def context_on(self, members: Sequence[Member]) -> int:
        """A vLLM server may have been given another context than the model's config has."""
        return max((member.context_tokens for member in members), default=self.context_tokens)

    def adapter_of(self, name: str, members: Sequence[Member]) -> str:
        """The adapter that one of this model's names stands for, or "" for the base model."""
        return "" if not name or name in self._served_names or name in self.model_names(members) else name

    def _prepare_plain(
        self, field: str, content: Plain | None, key: str, sampling: Sampling, request: Request
    ) -> Prompt:
        is_cut = False
        if content and request.truncation:
            token_ids, is_cut = self._cut_ids(field, content, key, request, request.truncation)
        else:
            token_ids = self._token_ids(field, content, key, request.add_special_tokens) if content else b""
        text = content if isinstance(content, str) and not is_cut else None
        prompt = Prompt(token_ids, sampling)
        if not request.sampling.echo:
            return prompt
        score_from = request.sampling.score_from or 0
        if not 0 <= score_from <= prompt.tokens:
            raise InvalidRequestError(
                f"{score_from} is outside a prompt of {prompt.tokens} tokens", field="sampling.score_from"
            )
        return replace(
            prompt,
            echo=(text or self.tokenizer.decode_packed(token_ids)) if request.echoes_text else "",
            score_from=None if sampling.logprobs is None else max(score_from, 1),  # Nothing predicts a first token.
        )

    def _cut_ids(
        self, field: str, content: Plain, key: str | None, request: Request, truncation: Truncation
    ) -> tuple[bytes, bool]:
        """The flag tells whether any were cut off."""
        whole_ids = self._token_ids(field, content, key, request.add_special_tokens, MAX_UNCUT_TOKENS)
        bare_ids = self._token_ids(field, content, key, uncut_tokens=MAX_UNCUT_TOKENS)
        token_ids = truncate(whole_ids, bare_ids, truncation, self.context_on(self._workers()))
        return token_ids, len(token_ids) < len(whole_ids)

    def _prepare_chat(
        self, field: str, chat: Chat, key: str, sampling: Sampling, schema_rule: str | None, is_hybrid: bool
    ) -> Prompt:
        self._check_message_count(field, chat)
        with _within(field):
            tools = tool_rules(chat)
            text = self._template.render(chat)
            # Only a worker that keeps some positions and not others has a use for this second rendering.
            opening = self._template.generation_prompt(chat, text) if is_hybrid else ""
            thinking = self._template.thinking_after(chat, text)
            dialect = self._template.dialect(chat)
            grammar = write_grammar(schema_rule, tools, thinking, dialect, self.tokenizer.added_tokens)
            if grammar and chat.continue_final_message:
                raise InvalidRequestError("enforced output cannot start in mid-message", field="continue_final_message")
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
            parts=Parts.of_chat(chat),
        )

    def _check_message_count(self, field: str, chat: Chat) -> None:
        """Rendering takes hundreds of bytes for a message, even for an empty one."""
        count = len(chat.messages)
        if count > _FEW_MESSAGES and count > (context_tokens := self.context_on(self._workers())):
            problem = f"{count} messages exceed the model's context of {context_tokens} tokens"
            raise PromptTooLongError(problem, field=field)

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
        uncut_tokens: int = 0,
    ) -> bytes:
        """A text that is plainly longer than both the context and `uncut_tokens` is not tokenized."""
        if isinstance(content, PackedIds):
            _check_request_tokens(count_ids(content.token_ids))
            if content.largest >= self._vocab_size:
                raise self._first_unknown_id_error(field, content.token_ids)
            return content.token_ids
        if not isinstance(content, str):
            _check_request_tokens(len(content))
            with suppress(ValueError):
                token_ids = pack_ids(content)
                if self._are_known(token_ids):
                    return token_ids
            raise self._unknown_id_error(field, content)
        if self.tokenizer.is_missing:
            raise InvalidRequestError(f"{MISSING}; send chats over HTTP, where servers render them", field=field)
        if self.tokenizer.surely_exceeds(content, max(self.context_tokens, uncut_tokens)):
            context_tokens = self.context_on(self._workers())
            if context_tokens <= self.context_tokens or self.tokenizer.surely_exceeds(content, context_tokens):
                problem = f"{len(content)} characters exceed the model's context of {context_tokens} tokens"
                raise PromptTooLongError(problem, field=field)
        try:
            token_ids = self.tokenizer.encode_packed(content, key, add_special_tokens=add_special_tokens)
        except TypeError:
            raise InvalidRequestError("the text holds half of a surrogate pair", field=field) from None
        if self.tokenizer.id_count > self._vocab_size and not self._are_known(token_ids):
            raise self._first_unknown_id_error(field, token_ids)
        return token_ids

    def _are_known(self, token_ids: bytes) -> bool:
        return bool(np.frombuffer(token_ids, "<u4").max(initial=0) < self._vocab_size)

    def _first_unknown_id_error(self, field: str, token_ids: bytes) -> InvalidRequestError:
        ids = np.frombuffer(token_ids, "<u4")
        at = int((ids >= self._vocab_size).argmax())
        return InvalidRequestError(describe_unknown_token(int(ids[at]), self._vocab_size), field=f"{field}[{at}]")

    def _unknown_id_error(self, field: str, token_ids: Sequence[int]) -> InvalidRequestError:
        at, token = next((at, token) for at, token in enumerate(token_ids) if not 0 <= token < self._vocab_size)
        return InvalidRequestError(describe_unknown_token(token, self._vocab_size), field=f"{field}[{at}]")

    def _check_fit(self, field: str, prompt: Prompt, members: Sequence[Member]) -> None:
        if not prompt.tokens:
            raise InvalidRequestError("the prompt is empty", field=field)
        for member in members:
            if prompt.fit_on(member):
                return
        members = [member for member in members if not member.only_prefills]
        able = [member for member in members if prompt.missing_on(member) is None]
        if members and not able:
            workers = f"these {members[0].engine} workers"
            if any(prompt.missing_on(member) == NEWER_SERVER for member in members):
                problem = f"this grammar could end a server older than vLLM {spell(prompt.least_version)}; upgrade them"
                raise InvalidRequestError(problem, field=prompt.grammar_field)
            if not any(member.runs_token_ids for member in members):
                raise InvalidRequestError(ONLY_WHOLE_REQUESTS)
            if any(prompt.missing_on(member) == Capability.LOGPROBS for member in members):
                raise InvalidRequestError(f"{workers} have none", field="sampling.logprobs")
            raise InvalidRequestError(f"{workers} cannot enforce a grammar", field=prompt.grammar_field)
        context_tokens = self.context_on(able)
        if not fit_of(prompt.tokens, prompt.sampling.max_tokens, context_tokens, context_tokens):
            room = f"the model's context of {context_tokens}"
        elif able:
            room = f"the largest worker's KV cache of {max(member.cache_tokens for member in able)}"
        else:
            return
        output = " and one of output" if prompt.sampling.max_tokens else ""
        raise PromptTooLongError(f"{prompt.tokens} tokens{output} do not fit {room} tokens", field=field)


def _with_enforcement(sampling: Sampling, request: Request, *, on_servers: bool) -> tuple[Sampling, str | None]:
    """The settings for text and token ids, and the schema's rule where a grammar may need it."""
    options = request.sampling
    schema = options.json_schema
    schema_rule = None
    if schema is not None and (not on_servers or any(isinstance(content, Chat) for content in request.prompts)):
        schema_rule = json_rule(schema, "sampling.json_schema")
    if on_servers and (options.server_fields or schema is not None):
        sampling = replace(
            sampling, server_fields=encode_server_fields(options.server_fields, schema, len(request.prompts))
        )
    elif schema_rule:
        sampling = replace(sampling, grammar=_grammar_of(schema_rule))
    return sampling, schema_rule


def _grammar_of(schema_rule: str) -> str:
    return write_grammar(schema_rule, ToolRules(), Thinking.NEVER, Dialect(), {})


def _check_request_tokens(tokens: int) -> None:
    if tokens > MAX_REQUEST_TOKENS:
        raise PromptTooLongError(f"a request may have {MAX_REQUEST_TOKENS} tokens in all", field="prompts")


def adapter_names(members: Sequence[Member]) -> list[str]:
    return sorted({adapter.name for member in members for adapter in member.adapters})


def cache_key(tenant: Tenant, salt: str) -> str:
    """What stands for a tenant and a salt in hashes and on the way to workers. The salt itself stays here."""
    if not tenant.cache and not salt:
        return ""
    owner = f"tenant\0{tenant.cache}\0" if tenant.cache else ""  # A name has no NUL, so no salt can pose as one.
    return hashlib.sha256(f"{owner}salt\0{salt}".encode()).hexdigest()[:32]


def _field_of(number: int, content: Content) -> str:
    kind = ".text" if isinstance(content, str) else ".chat" if isinstance(content, Chat) else ".token_ids"
    return f"prompts[{number}]{'' if content is None else kind}"


@contextmanager
def _within(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(error.problem, field=f"{field}.{error.field}") from None
