"""Unpacks a request's compressed body."""

import asyncio
import zlib
from http import HTTPStatus

from warmroute_proto.errors import quote
from warmroute_proto.link.wire import MAX_MESSAGE_BYTES
from warmroute_router.apis.fields import HttpError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def is_compressed(content_encoding: bytes) -> bool:
    """Raises HttpError for an encoding that `decompress` does not know."""
    name = content_encoding.decode("latin-1").lower()
    if name in ("", "identity"):
        return False
    if name in ("gzip", "x-gzip", "deflate"):
        return True
    problem = f"the Content-Encoding {quote(name)} is not supported; send the body as it is, or with gzip"
    raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, problem, [(b"accept-encoding", b"gzip, deflate")])


async def decompress(body: bytes) -> bytes:
    """Raises HttpError. A few kilobytes can unpack to many megabytes, so a thread does it."""
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        unpacked = await asyncio.to_thread(stream.decompress, body, MAX_MESSAGE_BYTES + 1)
    except zlib.error as error:
        raise HttpError(HTTPStatus.BAD_REQUEST, f"the body does not match its Content-Encoding: {error}") from None
    if len(unpacked) > MAX_MESSAGE_BYTES:
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"unpacked, the body exceeds {MAX_MESSAGE_BYTES} bytes")
    if not stream.eof or stream.unused_data:
        raise HttpError(HTTPStatus.BAD_REQUEST, "the compressed body is cut short, or has more than one stream")
    return unpacked
