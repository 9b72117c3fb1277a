"""Lifts a long prompt of token ids out of a request's bytes, so that none of its ids becomes a Python object.

The ids are cut into stretches as they stand there, and only those stretches are decoded that the same tenant has not
sent before under the same salt. Whatever is unusual is left to the usual parser, which names any fault.
"""

import re
import secrets
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import simdjson
from google.protobuf.message import DecodeError

from warmroute_index.memo import Memo
from warmroute_proto.v1 import router_pb2 as pb
from warmroute_router.front.large_protobuf import VARINT_END, parse_ids
from warmroute_router.intake.prompts import cache_key
from warmroute_router.limits import LARGE_BYTES, SMALL_BYTES, read_varint
from warmroute_router.request import PackedIds
from warmroute_router.tenants import Tenant

STRETCH_BYTES = 4096
MAX_BYTES = 2**25
"""For each front end: 3 to 5 million tokens."""

_JSON_START = re.compile(rb'"prompt": ?\[\d')
_PROTOBUF_TAGS = (0x0A, 0x12, 0x0A)
"""Of the first of `prompts`, its `token_ids` and their `ids`."""
_COMMA = re.compile(rb",")


class _Stretches:
    def __init__(self, cut_after: re.Pattern[bytes], decode: Callable[[bytes], PackedIds | None]) -> None:
        self._cut_after, self._decode = cut_after, decode
        self._known: Memo[tuple[str, bytes], PackedIds] = Memo(
            MAX_BYTES, lambda key, ids: len(key[1]) + len(ids.token_ids)
        )

    def read(self, data: bytes, start: int, end: int, owner: str) -> PackedIds | None:
        parts, largest = [], 0
        while start < end:
            found = self._cut_after.search(data, start + STRETCH_BYTES, end)
            cut = found.end() if found else end
            key, start = (owner, data[start:cut]), cut
            if (ids := self._known.get(key)) is None:
                if (ids := self._decode(key[1])) is None:
                    return None
                self._known.keep({key: ids})
            parts.append(ids.token_ids)
            largest = max(largest, ids.largest)
        return PackedIds(b"".join(parts), largest)


class JsonLifter:
    """For one thread."""

    def __init__(self) -> None:
        self._parser = simdjson.Parser()
        self._mark = secrets.token_hex(16)
        self._stretches = _Stretches(_COMMA, self._decode)

    def lift(self, body: bytes, tenant: Tenant) -> tuple[dict[str, Any], PackedIds] | None:
        """The body's fields, with some text for a prompt, and the ids."""
        if not STRETCH_BYTES < len(body) < LARGE_BYTES or not (found := _JSON_START.search(body, 0, STRETCH_BYTES)):
            return None
        start, end = found.end() - 1, body.find(b"]", found.end())
        if not body[end - 1 : end].isdigit():
            return None
        try:
            fields = msgspec.json.decode(b'%b"%b"%b' % (body[: start - 1], self._mark.encode(), body[end + 1 :]))
            is_own = fields["prompt"] == self._mark  # And not, say, one among the body's metadata.
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        if not is_own or not isinstance(salt := fields.get("cache_salt") or "", str):
            return None
        ids = self._stretches.read(body, start, end, cache_key(tenant, salt))
        return (fields, ids) if ids else None

    def _decode(self, stretch: bytes) -> PackedIds | None:
        try:
            numbers: Any = self._parser.parse(b"[%b]" % stretch.removesuffix(b","))
            return PackedIds.narrow(np.frombuffer(numbers.as_buffer(of_type="u"), np.uint64))
        except (ValueError, TypeError, RuntimeError):
            return None


class ProtobufLifter:
    def __init__(self) -> None:
        self._stretches = _Stretches(VARINT_END, self._decode)

    def lift(self, data: bytes, tenant: Tenant) -> tuple[pb.GenerateRequest, PackedIds] | None:
        """The request without its first prompt, and that prompt's ids."""
        if not STRETCH_BYTES < len(data) <= SMALL_BYTES:
            return None
        start, ends = 0, set()
        try:
            for tag in _PROTOBUF_TAGS:
                if data[start] != tag:
                    return None
                size, start = read_varint(data, start + 1)
                ends.add(end := start + size)
            if len(ends) > 1 or not start < end <= len(data):
                return None
            rest = pb.GenerateRequest.FromString(data[end:])
        except (ValueError, DecodeError):
            return None
        ids = self._stretches.read(data, start, end, cache_key(tenant, rest.cache_salt))
        return (rest, ids) if ids else None

    def _decode(self, stretch: bytes) -> PackedIds | None:
        try:
            return PackedIds.narrow(parse_ids(stretch).view(np.uint64))
        except DecodeError:
            return None
