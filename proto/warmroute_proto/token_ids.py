"""Token ids as little-endian uint32, the form in which they are hashed and sent."""

import struct
import sys
from array import array
from collections.abc import Sequence

ID_BYTES = 4


def pack_ids(ids: Sequence[int]) -> bytes:
    """Raises ValueError for anything but integers from 0 to 2**32 - 1."""
    try:
        packed = array("I", ids)
    except (TypeError, OverflowError):
        raise ValueError("token ids must be integers from 0 to 4294967295") from None
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def unpack_ids(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{count_ids(packed)}I", packed)


def count_ids(packed: bytes) -> int:
    return len(packed) // ID_BYTES
