"""Runs plain prompts for a model without a tokenizer.json, by having a server tokenize their text."""

import asyncio

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError, ServingError
from warmroute_proto.link.jobs import Forward, Sampling
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.dispatch.asking import Asker
from warmroute_router.request import Content, Prompt, Request
from warmroute_router.text.tokenizer import MISSING

_PATH = "/v1/completions"
_TEXTS_AT_ONCE = 8


async def with_text_tokenized(request: Request, asker: Asker) -> Request:
    """Raises ServingError, also for what only a tokenizer here could do."""
    options = request.sampling
    for name, is_asked in (("echo", options.echo), ("logprobs", options.logprobs is not None)):
        if is_asked:
            raise InvalidRequestError(f"not supported, since {MISSING}", field=f"sampling.{name}")

    async def tokenize(content: Content) -> Content:
        if not content or not isinstance(content, str):
            return content
        body = msgspec.json.encode({"prompt": content, "add_special_tokens": request.add_special_tokens})
        answer = await asker.ask(_PATH, Prompt(b"", Sampling(0), forward=Forward(_PATH, body)))
        if isinstance(answer, ServingError):
            raise answer
        return unpack_ids(answer.token_ids)

    prompts: list[Content] = []
    for start in range(0, len(request.prompts), _TEXTS_AT_ONCE):
        prompts += await asyncio.gather(*map(tokenize, request.prompts[start : start + _TEXTS_AT_ONCE]))
    return replace(request, prompts=prompts)
