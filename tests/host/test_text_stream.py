import random

import pytest

from tests.support.models import byte_tokenizer, piece_tokenizer
from warmroute_host.text_stream import Detokenizer, TextStream

WORDS = ["okE", "D!x", "ab", "aab", "ba"]
BYTES, PIECES = byte_tokenizer(WORDS), piece_tokenizer()


def play(tokenizer, token_ids, stop=(), **rules):
    """The pieces that a stream releases, the closing one included."""
    stream, pieces = TextStream(Detokenizer(tokenizer), stop, **rules), []
    for token in token_ids:
        pieces.append(stream.push(token))
        if stream.stopped:
            break
    return [*pieces, stream.close()]


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def ids(*tokens):
    return [BYTES.token_to_id(token) for token in tokens]


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "sentencepiece"])
def test_characters_split_over_byte_tokens_come_out_whole(tokenizer):
    text = " a 안녕하세요 w 👩‍👩‍👧 a"
    prompt = tokenizer.encode("a").ids
    token_ids = tokenizer.encode("a" + text).ids[len(prompt) :]
    pieces = play(tokenizer, token_ids)
    assert text_of(pieces) == text
    assert [token for piece in pieces for token in piece.token_ids] == token_ids


def test_a_stop_string_over_three_tokens_is_cut_and_never_shown():
    pieces = play(BYTES, ids("okE", "N", "D!x", "ab"), ["END!"])
    assert [piece.text for piece in pieces] == ["", "", "ok", ""]
    assert list(pieces[2].token_ids) == ids("okE", "N", "D!x")


def test_the_start_of_a_stop_string_is_given_back_at_the_end():
    assert text_of(play(BYTES, ids("okE", "N"), ["END!"])) == "okEN"


def test_a_run_of_invalid_bytes_is_not_held_for_ever():
    lone_lead_byte = BYTES.encode("한").ids[0]
    pieces = play(BYTES, [lone_lead_byte] * 100)
    assert len(pieces[-1].token_ids) < 10
    assert text_of(pieces) == "\ufffd" * 100


def test_any_stream_equals_a_one_shot_decode_and_resumes_at_any_cut():
    rng = random.Random(0)
    alphabet = [*ids("a", "b", "ab", "aab", "ba", "</s>"), *BYTES.encode("한😀").ids]
    for _ in range(2000):
        token_ids = rng.choices(alphabet, k=rng.randint(1, 25))
        stop = ["".join(rng.choices("ab한", k=rng.randint(2, 5))) for _ in range(rng.randint(0, 2))]
        pieces = play(BYTES, token_ids, stop)

        ends = range(1, len(token_ids) + 1)
        used = next((end for end in ends if any(s in BYTES.decode(token_ids[:end]) for s in stop)), len(token_ids))
        whole = BYTES.decode(token_ids[:used])
        assert text_of(pieces) == whole[: min((whole.index(s) for s in stop if s in whole), default=None)]
        assert [token for piece in pieces for token in piece.token_ids] == token_ids[:used]

        delivered = pieces[: rng.randrange(used)]
        rest = token_ids[sum(len(piece.token_ids) for piece in delivered) :]
        assert text_of(delivered) + text_of(play(BYTES, rest, stop)) == text_of(pieces)


@pytest.mark.parametrize("keeps_stop", [False, True])
def test_a_stop_string_counts_once_it_ends_behind_the_least_number_of_tokens(keeps_stop):
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices(["a", "b", "ab", "aab", "ba"], k=8)
        stop, min_tokens = "".join(rng.choices("ab", k=rng.randint(1, 4))), rng.randint(0, 8)
        text, exempt = "".join(tokens), len("".join(tokens[:min_tokens]))
        ends = [end for end in range(exempt + 1, len(text) + 1) if text[:end].endswith(stop)]
        expected = text[: ends[0] - (0 if keeps_stop else len(stop))] if ends else text
        assert text_of(play(BYTES, ids(*tokens), [stop], keeps_stop=keeps_stop, min_tokens=min_tokens)) == expected
