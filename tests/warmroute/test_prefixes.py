import hashlib
import pickle

import numpy as np
import pytest

from warmroute import block_hashes, cache_hit_tokens

SYSTEM = list(range(1000))
A = SYSTEM + [7] * 200


def test_a_shared_system_prompt_and_a_repeat():
    cache = set(block_hashes(A))
    assert cache_hit_tokens(cache, SYSTEM + [9] * 200) == 992
    assert cache_hit_tokens(cache, A) == 1184


@pytest.mark.parametrize("extra", [None, "lora", 7, ("lora", "x", b"y")])
def test_each_hash_is_the_pickle_of_its_parent_its_tokens_and_extra(extra):
    expected = [hashlib.sha256(b"vllm-none-hash").digest()]
    for start in range(0, 992, 16):
        link = (expected[-1], tuple(SYSTEM[start : start + 16]), extra)
        expected.append(hashlib.sha256(pickle.dumps(link, protocol=5)).digest())
    assert block_hashes(SYSTEM, extra) == expected[1:]


def test_a_change_in_one_block_changes_every_later_hash():
    before, after = block_hashes(A), block_hashes([*A[:20], 0, *A[21:]])
    assert before[0] == after[0]
    assert set(before[1:]).isdisjoint(after)


@pytest.mark.parametrize(
    ("tokens", "hashes", "hit"), [(0, 0, 0), (1, 0, 0), (15, 0, 0), (16, 1, 0), (17, 1, 16), (32, 2, 16), (47, 2, 32)]
)
def test_partial_blocks_exact_multiples_and_short_prompts(tokens, hashes, hit):
    assert len(block_hashes(A[:tokens])) == hashes
    assert cache_hit_tokens(set(block_hashes(A)), A[:tokens]) == hit


@pytest.mark.parametrize("missing", [0, 3])
def test_the_hit_stops_at_a_missing_block(missing):
    hashes = block_hashes(A)
    assert cache_hit_tokens(set(hashes) - {hashes[missing]}, A) == 16 * missing


def test_extras_never_hit_each_other():
    extras = [None, ("adapter", "x"), ("salt", "x"), ("salt", "y"), "", 0]
    for stored in extras:
        cache = set(block_hashes(A, stored))
        assert [cache_hit_tokens(cache, A, extra) for extra in extras] == [1184 * (e is stored) for e in extras]


def test_equal_values_give_equal_hashes():
    for tokens in (tuple(SYSTEM), range(1000), np.arange(1000), list(np.arange(1000, dtype=np.int32)), iter(SYSTEM)):
        assert block_hashes(tokens) == block_hashes(SYSTEM)
    word, twin = "tenant", "".join(["ten", "ant"])
    assert word is not twin
    assert block_hashes(A, (word, word, 3)) == block_hashes(A, (np.str_(word), twin, np.int64(3)))


def test_another_block_size():
    assert cache_hit_tokens(set(block_hashes(A, block_size=64)), SYSTEM, block_size=64) == 960


def test_bad_input_is_named():
    for tokens in ([-1] * 16, [1.5] * 16, "text", [2**32]):
        with pytest.raises(ValueError, match="token ids"):
            block_hashes(tokens)
    with pytest.raises(TypeError, match="not set"):
        block_hashes(A, {"a"})
    with pytest.raises(ValueError, match="at least one token"):
        block_hashes(A, block_size=0)
