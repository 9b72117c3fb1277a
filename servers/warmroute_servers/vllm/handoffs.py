"""The two legs of a request whose prefill and decode are apart, on vLLM's NixlConnector. This does no I/O."""

from typing import Any

import msgspec

from warmroute_host.settings import Role
from warmroute_servers.vllm.versions import REPEATS_PREFILL_COUNTS, is_older, spell

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_FOR_THE_OUTPUT = ("stream_options", "return_token_ids", "min_tokens")
_FLAG = """--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'"""


class _Reply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw


class _Handoff(msgspec.Struct):
    do_remote_prefill: bool
    remote_prefill_cached_tokens: int
    """The decode leg repeats this as its own count. Without it, that calls the whole prompt cached."""


def as_prefill_leg(body: bytes, target: str) -> bytes:
    """A streamed reply would lack the hand-off."""
    given = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
    fields: dict[str, Any] = {name: given[name] for name in given if name not in (*_FOR_THE_OUTPUT, *_LIMITS)}
    fields["max_output_tokens" if target.startswith("/v1/responses") else "max_tokens"] = 1
    fields["stream"] = False
    fields["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
    return msgspec.json.encode(fields)


def read_handoff(reply: bytes) -> bytes:
    """The decode leg's `kv_transfer_params`. Empty if the reply has none that can be used."""
    try:
        handoff = msgspec.json.decode(reply, type=_Reply).kv_transfer_params
        return bytes(handoff) if msgspec.json.decode(handoff, type=_Handoff).do_remote_prefill else b""
    except (ValueError, RecursionError):
        return b""


def find_bar_to_splitting(role: Role, version: tuple[int, ...], *, has_nixl: bool) -> str | None:
    """Empty for a server that was not meant to take part."""
    if not has_nixl:
        return f"it is left unused, as it cannot hand over KV; start vLLM with {_FLAG}" * (role is Role.PREFILL)
    if is_older(version, REPEATS_PREFILL_COUNTS):
        return f"it would miscount the hits of split prompts, and gets none; upgrade to {spell(REPEATS_PREFILL_COUNTS)}"
    return None
