"""The few requests that a server would answer but is not sent, since they are unsafe or need stored state."""

from collections.abc import Sequence

from warmroute_index.members import Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.chats import Fields
from warmroute_router.apis.forwarded import RESPONSES, Api

_REFUSED = {
    "previous_response_id": "a stored response is on one server only; send the whole input",
    "kv_cache_report_mode": "it makes vLLM announce cached blocks again",
    "kv_transfer_params": "it can set the billed cached_tokens, replace the prompt, or name a host to dial",
    "ec_transfer_params": "it can name a host for the server to dial",
}
"""Fields that a server would act on, and why no caller may send them. vLLM also reads some inside `vllm_xargs`."""
_REFUSED_IN_RESPONSES = {**_REFUSED, "background": "the reply would be stored on one server only, with unknown usage"}


def refuse_what_is_unsafe(api: Api, fields: Fields, key: str, members: Sequence[Member]) -> None:
    """`key` is the request's cache key. Raises InvalidRequestError."""
    extras = fields.get("vllm_xargs")
    for name, reason in (_REFUSED_IN_RESPONSES if api is RESPONSES else _REFUSED).items():
        if fields.get(name) or (isinstance(extras, dict) and extras.get(name)):
            raise InvalidRequestError(f"not supported, as {reason}", field=name)
