"""The messages between a router and a worker, and their bytes.

1. The router says `Hello`. If the worker has a cluster secret, it says `Hello` too, and the router sends its `Proof`.
2. The worker sends a `Greeting`.
3. Commands go one way, and news the other, until either end closes. A worker may give a `Refusal` first, at any point.

A worker that pulls KV calls its peer as a router would, and sends `Fetch` in place of commands.

A *frame* is a length, in four bytes with the lowest first, and then a MessagePack array of messages. A message is an
array of its class's name and its fields. Routers and workers of two releases may meet, so a new field goes last and
has a default.
"""

import struct
from typing import Any

import msgspec

from warmroute_proto.errors import (
    EngineError,
    InvalidRequestError,
    OutOfFilesError,
    ServingError,
    UnavailableError,
    UpstreamError,
)
from warmroute_proto.link.jobs import Cancel, Note, Report, Submit, Update, Value

MAX_MESSAGE_BYTES = 64 * 2**20
"""The largest request that a router accepts, and the largest frame that a worker of the first release does."""

MAX_FRAME_BYTES = 2**30
"""A moved job also holds all its output so far, and the scores of a long prompt come in few messages."""

LENGTH_BYTES = 4

_FRAME_HEAD = struct.Struct("<IB4s")
_ARRAY_32 = 0xDD

_ERRORS = {
    "INVALID_ARGUMENT": InvalidRequestError,
    "UNAVAILABLE": UnavailableError,
    "INTERNAL": EngineError,
    "OUT_OF_FILES": OutOfFilesError,
}
"""The kinds that a worker sends, by their names on the wire. A server's error goes by its status instead."""


class Hello(Value, frozen=True, tag=True):
    challenge: str
    """Empty without a secret. handshake.py has the rules."""


class Proof(Value, frozen=True, tag=True):
    proof: bytes


class ServerAddress(Value, frozen=True):
    """How to call one rank of an outside server. Routers learn this here alone: anyone may have written to Redis."""

    url: str
    api_key: str
    rank: int | None
    """None where the server has only one."""
    listed_urls: tuple[str, ...]
    """Of all servers that the mirror's process watches."""
    authorities: bytes = b""
    """The certificates to trust for an https:// URL, in DER. Empty for the system's."""

    def has_access_of(self, other: "ServerAddress") -> bool:
        return self.api_key == other.api_key and self.authorities == other.authorities

    def __repr__(self) -> str:
        return f"ServerAddress({self.url!r}, rank={self.rank})"


class Greeting(Value, frozen=True, tag=True):
    member: bytes
    """The worker's member record, as JSON."""
    report: Report
    proof: bytes
    server: ServerAddress | None = None
    """Given by a mirror whose server routers should call themselves. It still relays for a router that does not."""


class Change(Value, frozen=True, tag=True):
    """The worker's member record is not what it was, or it has begun to drain."""

    member: bytes
    is_draining: bool
    """It is about to stop. A router sends it nothing new, and closes once it has no job left there."""


class Refusal(Value, frozen=True, tag=True):
    reason: str


class WantedEntry(Value, frozen=True):
    group: int
    digests: tuple[bytes, ...]
    """The entry's last hash, and then those of longer entries in its block, which serve as well."""


class Fetch(Value, frozen=True, tag=True):
    """Asks for KV. Answers may come in any order."""

    number: int
    entries: tuple[WantedEntry, ...]


class Fetched(Value, frozen=True, tag=True):
    number: int
    payloads: list[bytearray]
    """The bytes of each entry's block, up to the first entry that the worker lacks."""


ToWorker = Hello | Proof | Submit | Cancel | Note | Fetch
ToRouter = Hello | Greeting | Change | Refusal | Report | Update | Fetched


def _encode_error(error: object) -> tuple[str, str, int]:
    if not isinstance(error, ServingError):
        raise NotImplementedError(f"a message cannot hold a {type(error).__name__}")
    name = next((name for name, kind in _ERRORS.items() if isinstance(error, kind)), "INTERNAL")
    return name, error.problem, error.status if isinstance(error, UpstreamError) else 0


def _decode_error(_kind: type, fields: Any) -> ServingError:
    name, problem, status = msgspec.convert(fields, tuple[str, str, int])
    return UpstreamError(problem, status) if status else _ERRORS.get(name, EngineError)(problem)


encode = msgspec.msgpack.Encoder(enc_hook=_encode_error).encode
TO_WORKER = msgspec.msgpack.Decoder(list[ToWorker])
TO_ROUTER = msgspec.msgpack.Decoder(list[ToRouter], dec_hook=_decode_error)


def frame(messages: list[bytes], message_bytes: int) -> bytes:
    """Of encoded messages, whose lengths add up to `message_bytes`."""
    length = _FRAME_HEAD.size - LENGTH_BYTES + message_bytes
    return b"".join([_FRAME_HEAD.pack(length, _ARRAY_32, len(messages).to_bytes(4)), *messages])
