"""Has a server tokenize the text of plain prompts: for a model without a tokenizer.json, and around a `suffix`."""

import asyncio

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError, ServingError
from warmroute_proto.link.jobs import Forward, Sampling
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.dispatch.asking import Asker
from warmroute_router.request import Content, Prompt, Request
from warmroute_router.text.tokenizer import MISSING
from warmroute_servers.backend import COMPLETION_WITH_SUFFIX

_PATH = "/v1/completions"
_TEXTS_AT_ONCE = 8


def refuse_what_needs_a_tokenizer(request: Request) -> None:
    """Raises InvalidRequestError."""
    options = request.sampling
    for name, is_asked in (("echo", options.echo), ("logprobs", options.logprobs is not None)):
        if is_asked:
            raise InvalidRequestError(f"not supported, since {MISSING}", field=f"sampling.{name}")


async def with_text_tokenized(request: Request, asker: Asker) -> Request:
    """Raises ServingError."""
    path = COMPLETION_WITH_SUFFIX if request.suffix else _PATH
    settings: dict[str, object] = {"add_special_tokens": request.add_special_tokens}
    if request.suffix:
        settings["suffix"] = request.suffix

    async def tokenize(content: Content) -> Content:
        if not isinstance(content, str) or not (content or request.suffix):
            return content
        body = msgspec.json.encode({"prompt": content, **settings})
        answer = await asker.ask(path, Prompt(b"", Sampling(0), forward=Forward(_PATH, body)))
        if isinstance(answer, ServingError):
            raise answer
        return unpack_ids(answer.token_ids)

    prompts: list[Content] = []
    for start in range(0, len(request.prompts), _TEXTS_AT_ONCE):
        prompts += await asyncio.gather(*map(tokenize, request.prompts[start : start + _TEXTS_AT_ONCE]))
    return replace(request, prompts=prompts)
