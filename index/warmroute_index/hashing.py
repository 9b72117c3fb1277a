"""The hash chain that names a prompt's prefixes.

The hash of a unit covers its parent's hash, its token ids and `extra`, which is all else that changes the KV.
With a lookahead it also covers that many later tokens, and exists only once they do. A partial tail has no hash.
"""

import numbers
import pickle
import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Protocol

ROOT = sha256(b"vllm-none-hash").digest()
"""The parent of every first unit."""

DIGEST_BYTES = len(ROOT)

KEY_BYTES = 8
"""How much of a digest the index keeps. Engines use all of it, so a collision here only misroutes."""

ID_BYTES = 4

_ADAPTER_TAG, _CACHE_KEY_TAG, _LOOKAHEAD_TAG = 1, 2, 3


class Encoding(Protocol):
    def __call__(self, parent: bytes, unit: bytes, lookahead: bytes, /) -> bytes:
        """Serialize one link of the chain. Token ids come as little-endian uint32."""


def chain(
    token_ids: bytes, encoding: Encoding, unit_tokens: int, lookahead_tokens: int = 0, parent: bytes = ROOT
) -> list[bytes]:
    """Hash each whole unit of packed `token_ids`, which follow the unit that hashed to `parent`."""
    unit, ahead = unit_tokens * ID_BYTES, lookahead_tokens * ID_BYTES
    if not ahead and unit <= len(token_ids):  # The usual case, with less work for each unit.
        units = struct.iter_unpack(f"{unit}s", token_ids[: len(token_ids) - len(token_ids) % unit])
        return [parent := sha256(encoding(parent, ids, b"")).digest() for (ids,) in units]
    digests = []
    for end in range(unit, len(token_ids) - ahead + 1, unit):
        parent = sha256(encoding(parent, token_ids[end - unit : end], token_ids[end : end + ahead])).digest()
        digests.append(parent)
    return digests


def index_keys(digests: Iterable[bytes]) -> bytes:
    """Shorten digests to index keys, end to end."""
    return b"".join([digest[:KEY_BYTES] for digest in digests])


def packed_encoding(*, adapter: str = "", cache_key: str = "") -> Encoding:
    """The language-neutral encoding that clusters use: parent, ids, then tagged and length-prefixed extras."""
    extras = _tagged(_ADAPTER_TAG, adapter.encode()) + _tagged(_CACHE_KEY_TAG, cache_key.encode())

    def encode(parent: bytes, unit: bytes, lookahead: bytes) -> bytes:
        link = parent + unit + extras
        return link + _tagged(_LOOKAHEAD_TAG, lookahead) if lookahead else link

    return encode


def pickle_encoding(extra: object = None) -> Encoding:
    """The encoding of the public `block_hashes`: a pickle of `(parent, token ids, extra)`."""
    extra = _canonical(extra, {})

    def encode(parent: bytes, unit: bytes, lookahead: bytes) -> bytes:
        covered = (extra, *_unpack(lookahead)) if lookahead else extra
        return pickle.dumps((parent, _unpack(unit), covered), protocol=5)

    return encode


def _tagged(tag: int, value: bytes) -> bytes:
    return struct.pack("<BI", tag, len(value)) + value if value else b""


def _unpack(token_ids: bytes) -> Sequence[int]:
    return struct.unpack(f"<{len(token_ids) // ID_BYTES}I", token_ids)


def _canonical(value: object, seen: dict[str, object]) -> object:
    """Rebuild `value` from plain types so that equal parts are one object.

    Pickle writes an object's second appearance as a reference, so ("ab", "ab") otherwise has two pickles.
    """
    plain: object
    match value:
        case None | bool():
            return value
        case numbers.Integral():
            return int(value)
        case float():
            return float(value)
        case str():
            plain = str.__str__(value)
        case bytes():
            plain = bytes(value)
        case tuple():
            plain = tuple(_canonical(item, seen) for item in value)
        case list():
            plain = [_canonical(item, seen) for item in value]
        case dict():
            plain = {_canonical(key, seen): _canonical(value[key], seen) for key in sorted(value, key=repr)}
        case _:
            raise TypeError(
                "extra must be made of None, numbers, strings, bytes, tuples, lists and dicts, "
                f"not {type(value).__name__}"
            )
    return seen.setdefault(repr(plain), plain)
