"""Hashes of a few stretches of a prompt, by which to know its text again behind a change.

Block hashes cannot do that: each covers all before it, and a change of length moves every later block. These stretches
are chosen by their content, as the lowest in each part of the prompt, so they move with the text.

    earlier   [ a  12:00 ...x....|......y...|..z....... ]
    this one  [ a  9:05 ...x.....|.....y....|.z.........|........ ]   x, y and z are found again
"""

from typing import NamedTuple

import numpy as np

from warmroute_proto.token_ids import ID_BYTES

KEPT_SAMPLES = 8
_FINER = 3
"""A prompt is searched in this many times as many parts. A longer one then still has an earlier one's lowest."""
_PARTS = KEPT_SAMPLES * _FINER
_STRETCH_TOKENS = 12
_MIX = np.uint32(0x9E3779B1)


class Samples(NamedTuple):
    searched: list[tuple[int, int]]
    """Each one's position and hash, in order."""
    kept: list[int]
    """The hashes to remember."""


def samples_of(token_ids: bytes) -> Samples:
    ids = np.frombuffer(token_ids, np.uint32)
    part_tokens = (len(ids) - _STRETCH_TOKENS) // _PARTS
    if part_tokens < 1:
        return Samples([], [])
    count = part_tokens * _PARTS
    scores = ids[:count] * _MIX
    scores += ids[_STRETCH_TOKENS - 1 :][:count]
    scores *= _MIX
    positions = scores.reshape(_PARTS, part_tokens).argmin(axis=1)
    positions += np.arange(0, count, part_tokens)
    searched = [(at, hash(token_ids[at * ID_BYTES : (at + _STRETCH_TOKENS) * ID_BYTES])) for at in positions.tolist()]
    lowest = scores[positions].reshape(KEPT_SAMPLES, _FINER).argmin(axis=1).tolist()
    return Samples(searched, [searched[part * _FINER + at][1] for part, at in enumerate(lowest)])
