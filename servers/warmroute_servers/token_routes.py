"""What the routes that give token ids have in common, and the samples that they are tried on. This does no I/O."""

from itertools import product
from typing import Any

import msgspec
from tokenizers import Tokenizer

from warmroute_proto.token_ids import pack_ids
from warmroute_servers.backend import IdQuestion

_PARTS = [{"type": "text", "text": " Größe"}, {"type": "text", "text": "12\n"}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Brest"}'}}
_SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "Its name"}}}
SAMPLE_CHATS: tuple[dict[str, Any], ...] = (
    {"messages": [{"role": "user", "content": _PARTS}]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "When?"},
            {"role": "assistant", "content": "", "reasoning": "Look it up.", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call00001", "content": "At noon."},
        ],
        "tools": [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": _SCHEMA}}],
    },
)
"""For `/tokenize`. Servers with other templates or settings are likely to give other ids for one of them."""

_FRAGMENTS = (
    *("the", "The", "1", "123456", ".", "_", "/", "'s", "'S", " ", "  ", "\t", "\n", "\n\n", "\r\n"),
    *("é", "e\u0301", "\ufb01", "서", "字", "🙂"),
)
_SAMPLED_ADDED_TOKENS = 2


class _Ids(msgspec.Struct):
    token_ids: list[int] = []
    tokens: list[int] = []


def read_ids(reply: bytes) -> bytes:
    """Packed. Raises ValueError."""
    ids = msgspec.json.decode(reply, type=_Ids)
    if not ids.token_ids and not ids.tokens:
        raise ValueError("the reply has no token ids")
    return pack_ids(ids.token_ids or ids.tokens)


def as_it_is(body: bytes, version: tuple[int, ...], model_type: str) -> IdQuestion:
    return IdQuestion(body, is_sure=True)


def sample_text(tokenizer: Tokenizer) -> str:
    """Each sort of text beside each other. vLLM builds some tokenizers by their class, and not as their file says.

    SmolLM2's then differs only in such places as a blank line before a digit.
    """
    added = [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
    return "".join(map("".join, product([*_FRAGMENTS, *added[:_SAMPLED_ADDED_TOKENS]], repeat=2)))
