import hashlib
import os
import struct
import subprocess
import sys

import pytest

from warmroute_index.hashing import ROOT, chain, index_keys, packed_encoding, pickle_encoding
from warmroute_proto.token_ids import pack_ids

IDS = pack_ids(range(40))
ENCODINGS = pytest.mark.parametrize("encoding", [packed_encoding(), pickle_encoding()], ids=["packed", "pickle"])

# If one of these changes, so do users' digests and the index format.
COMMITTED = [
    "6e14544f8c5609af5a2a340ebd30d34196aee6b06a7cadc9925f7c173f36382a",
    "de2c4a62fb3de80839087b31d802f247c913e6d7282e440e350545f29fb71ca5",
]


@pytest.mark.parametrize("hash_seed", ["0", "1", "random"])
def test_digests_are_the_committed_ones_in_any_process(hash_seed):
    program = (
        "from warmroute_index.hashing import *; from warmroute_proto.token_ids import pack_ids\n"
        "for encoding in packed_encoding(adapter='x', cache_key='y'), pickle_encoding({'b': 1, 'a': ('x', 'y')}):\n"
        "    print(chain(pack_ids(range(40)), encoding, 16)[-1].hex())"
    )
    env = {**os.environ, "PYTHONHASHSEED": hash_seed}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split() == COMMITTED


def test_packed_encoding_is_as_documented():
    link = ROOT + struct.pack("<2I", 5, 70_000) + b"\x01\x02\0\0\0ab" + b"\x02\x01\0\0\0k" + b"\x03\x04\0\0\0\x09\0\0\0"
    encoding = packed_encoding(adapter="ab", cache_key="k")
    assert chain(pack_ids([5, 70_000, 9]), encoding, 2, 1) == [hashlib.sha256(link).digest()]


def test_adapters_and_cache_keys_give_chains_of_their_own():
    extras = [{}, {"adapter": "x"}, {"cache_key": "x"}, {"cache_key": "y"}, {"adapter": "x", "cache_key": "y"}]
    extras += [{"adapter": "xy"}, {"adapter": "x\x02\x01\0\0\0y"}]
    digests = [digest for extra in extras for digest in chain(IDS, packed_encoding(**extra), 16)]
    assert len(set(digests)) == 2 * len(extras)


@ENCODINGS
def test_a_chain_can_be_continued_from_any_unit(encoding):
    whole = chain(IDS, encoding, 4, 1)
    assert chain(IDS[3 * 4 * 4 :], encoding, 4, 1, parent=whole[2]) == whole[3:]


@ENCODINGS
def test_a_lookahead_hash_waits_for_the_next_token_and_covers_it(encoding):
    def hashes(*token_ids):
        return chain(pack_ids(token_ids), encoding, 2, 1)

    assert hashes(1, 2) == []
    assert hashes(1, 2, 3) == hashes(1, 2, 3, 4)
    assert hashes(1, 2, 3) != hashes(1, 2, 4)


def test_index_keys_are_the_first_eight_bytes():
    assert index_keys([b"a" * 8 + b"x" * 24, b"b" * 32]) == b"a" * 8 + b"b" * 8
