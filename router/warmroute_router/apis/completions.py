"""Reads the body of a completion. For outside servers, the fields that the router does not act on go along unread."""

from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.bodies import CompletionBody
from warmroute_router.apis.fields import read_as, supported_fields
from warmroute_router.request import PackedIds, Request

_OWN_FIELDS = frozenset(CompletionBody.__struct_fields__)
_NOT_PASSED = _OWN_FIELDS | {"min_tokens", "suffix", "request_id", "kv_transfer_params", "ec_transfer_params"}
"""One request makes many calls, which can share neither an id nor a transfer."""

_REFUSED = {
    "prompt_embeds": "send text or token ids",
    "return_weight_versions": "leave it out",
}
"""A server is sent each prompt as token ids, and only tokens and scores come back."""

_NO_SEED = -1
_MOST_BIAS = 100.0
"""vLLM takes a larger one for this."""


class _ServerFields(msgspec.Struct):
    """Those of a server's fields that change how it must be called."""

    min_tokens: int = 0
    suffix: str = ""
    prompt_logprobs: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    use_beam_search: bool = False
    structured_outputs: dict[str, Any] | None = None


def read_completion(
    given: dict[str, Any], token_ids: PackedIds | None, *, is_for_servers: bool
) -> tuple[CompletionBody, Request]:
    """`token_ids` stand in for the prompt. Raises InvalidRequestError."""
    if not is_for_servers:
        body = read_as(CompletionBody, supported_fields(given, but=_OWN_FIELDS))
        return body, body.to_request(token_ids)

    fields = {name: value for name, value in given.items() if value is not None}
    for name, cure in _REFUSED.items():
        if fields.pop(name, None):
            raise InvalidRequestError(f"not supported; {cure}", field=name)
    passed = {name: value for name, value in fields.items() if name not in _NOT_PASSED and value not in ([], {})}
    if _is_structural_tag(fields.get("response_format")):
        passed["response_format"] = fields.pop("response_format")
    body = read_as(CompletionBody, fields)
    if body.seed == _NO_SEED:
        body.seed = None
    body.logit_bias = {token: max(-_MOST_BIAS, min(bias, _MOST_BIAS)) for token, bias in body.logit_bias.items()}
    request = body.to_request(token_ids)
    if not passed and "min_tokens" not in fields and "suffix" not in fields:
        return body, request

    known = read_as(_ServerFields, fields)
    if known.suffix and (body.echo or request.truncation or not all(isinstance(p, str) for p in request.prompts)):
        raise InvalidRequestError("needs prompts of text, and neither echo nor truncation", field="suffix")
    if body.stream and known.prompt_logprobs:
        raise InvalidRequestError("not available in a stream; use echo with logprobs", field="prompt_logprobs")
    if body.stream:
        passed.pop("prompt_logprobs", None)
    if known.use_beam_search:
        passed["ignore_eos"] = body.ignore_eos  # A beam ends at no other stop token.
    else:
        passed.pop("use_beam_search", None)
    options = replace(request.sampling, min_tokens=known.min_tokens, server_fields=passed)
    return body, replace(request, sampling=options, suffix=known.suffix)


def _is_structural_tag(response_format: object) -> bool:
    return isinstance(response_format, dict) and response_format.get("type") == "structural_tag"
