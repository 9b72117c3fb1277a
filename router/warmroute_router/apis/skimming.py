"""Decodes a request's body but for its *items*: the messages and tools, nearly all of which an agent has sent before.

A skimmed item is a `msgspec.Raw`. It has been neither checked nor copied, and is encoded by copying its bytes.
"""

from typing import Any

import msgspec
from msgspec import Raw

from warmroute_router.apis.fields import check_body, decode_object
from warmroute_router.limits import LARGE_BYTES

ITEM_FIELDS = ("messages", "input", "tools")

_LEAST_BYTES = 4096
"""A shorter body costs less to decode than to remember."""
_MOST_ITEMS = 4096

_TOP_LEVEL = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None])


def skim_object(body: bytes) -> dict[str, Any]:
    """Whatever is unusual is checked and decoded whole, which names any fault. Raises HttpError.

    Unless the body is large, only its depth has to be checked, and that can be done for each part by itself.
    """
    try:
        fields: dict[str, Any] | None = _TOP_LEVEL.decode(body) if _LEAST_BYTES < len(body) <= LARGE_BYTES else None
    except (ValueError, RecursionError):
        fields = None
    if fields is None:
        check_body(body)
        return decode_object(body)
    nested = {name: value for name, value in fields.items() if type(value) in (list, dict)}
    others = {name: value for name, value in nested.items() if not _holds_items(name, value)}
    return fields | _decode_again(others)


def skimmed_items(fields: dict[str, Any]) -> dict[str, list[Raw]]:
    """By the name of their field."""
    lists = {name: fields[name] for name in ITEM_FIELDS if isinstance(fields.get(name), list)}
    return {name: items for name, items in lists.items() if items and isinstance(items[0], Raw)}


def with_items_decoded(fields: dict[str, Any]) -> dict[str, Any]:
    """Raises HttpError."""
    return fields | _decode_again(skimmed_items(fields))


def decode_item(text: bytes) -> Any:
    """Raises HttpError."""
    return _decode_again({"items": [Raw(text)]})["items"][0]  # As deep as it stood in the body.


def _holds_items(name: str, value: object) -> bool:
    return name in ITEM_FIELDS and isinstance(value, list) and len(value) <= _MOST_ITEMS


def _decode_again(fields: dict[str, Any]) -> dict[str, Any]:
    text = msgspec.json.encode(fields)
    check_body(text)
    return decode_object(text)
