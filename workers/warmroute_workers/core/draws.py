"""The source of a sample's randomness."""

import hashlib
import struct

from warmroute_workers.cache.sequence import Sequence


def draw_key(sequence: Sequence, ahead: int = 0) -> int:
    """64 signed bits for the sequence's next token, or one `ahead` of that, from its seed, sample and position alone.

    No generator carries state, so output is the same in any batch, after preemption, and on another worker.
    """
    source = struct.pack("<qII", sequence.sampling.seed, sequence.sample, len(sequence.token_ids) + ahead)
    return int.from_bytes(hashlib.blake2b(source, digest_size=8).digest(), "little", signed=True)
