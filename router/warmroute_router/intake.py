"""Turns a request into prompts that a worker can run, or says what is wrong with it."""

import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import replace

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError, UnknownModelError
from warmroute_proto.token_ids import pack_ids
from warmroute_router.request import Prompt, Request
from warmroute_router.sampling import SamplingRules, describe_unknown_token
from warmroute_router.tokenizing import TextTokenizer

MAX_CHOICES = 16_384
"""Prompts times samples in one request."""

_MAX_QUOTED_CHARACTERS = 100


class Intake:
    def __init__(self, checkpoint: Checkpoint, served_names: tuple[str, ...]) -> None:
        self.tokenizer = TextTokenizer(checkpoint)
        self._rules = SamplingRules(checkpoint)
        self._served_names = served_names
        self._vocab_size = checkpoint.vocab_size
        self._context_tokens = checkpoint.context_tokens

    def prepare(self, request: Request, cache_tokens: int | None) -> list[Prompt]:
        """`cache_tokens` is the largest worker's cache, if there is a worker. Raises ServingError."""
        if request.model and request.model not in self._served_names:
            served = ", ".join(map(repr, self._served_names))
            raise UnknownModelError(
                f"model: {request.model[:_MAX_QUOTED_CHARACTERS]!r} is not served here; use {served}"
            )
        if not request.prompts:
            raise InvalidRequestError("prompts: give at least one prompt")
        sampling, samples = self._rules.resolve(request.sampling)
        if (choices := len(request.prompts) * samples) > MAX_CHOICES:
            raise InvalidRequestError(
                f"prompts: with n={samples} they make {choices} choices; the limit is {MAX_CHOICES}"
            )
        key, seed = cache_key(request.cache_salt), request.sampling.seed
        return [
            Prompt(
                token_ids=self._token_ids(f"prompts[{number}]", content, cache_tokens),
                # Without a seed, equal prompts in one request must not give equal output.
                sampling=replace(sampling, seed=secrets.randbits(63) if seed is None else seed),
                samples=samples,
                cache_key=key,
            )
            for number, content in enumerate(request.prompts)
        ]

    def _token_ids(self, field: str, content: str | Sequence[int] | None, cache_tokens: int | None) -> bytes:
        if content is None:
            raise InvalidRequestError(f"{field}: the prompt is empty; give text or token_ids")
        field += ".text" if isinstance(content, str) else ".token_ids"
        if isinstance(content, str) and content:
            if self.tokenizer.fewest_tokens(content) >= self._context_tokens:
                raise InvalidRequestError(
                    f"{field}: {len(content)} characters exceed the model's context of {self._context_tokens} tokens"
                )
            content = self.tokenizer.encode(content)
        if isinstance(content, str) or not content:
            raise InvalidRequestError(f"{field}: the prompt is empty")
        for limit, room in (
            (self._context_tokens, "the model's context"),
            (cache_tokens, "the largest worker's KV cache"),
        ):
            if limit is not None and len(content) >= limit:
                raise InvalidRequestError(
                    f"{field}: {len(content)} tokens and one of output do not fit {room} of {limit} tokens"
                )
        if min(content) < 0 or max(content) >= self._vocab_size:
            at, token = next((at, token) for at, token in enumerate(content) if not 0 <= token < self._vocab_size)
            raise InvalidRequestError(f"{field}[{at}]: {describe_unknown_token(token, self._vocab_size)}")
        return pack_ids(content)


def cache_key(salt: str) -> str:
    """What stands for a salt in hashes and on the way to workers. The salt itself stays here."""
    return hashlib.sha256(b"salt\0" + salt.encode()).hexdigest()[:32] if salt else ""
