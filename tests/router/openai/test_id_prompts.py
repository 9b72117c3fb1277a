"""Ids that are lifted out of a body must be those that the usual parser finds."""

import json
import random

import msgspec
import pytest

from warmroute_proto.token_ids import unpack_ids
from warmroute_router.openai.id_prompts import IdLifter

IDS = json.dumps(list(range(400)))
ODD = ["-1", "-0", "01", "1.0", "1e2", "4294967296", "9" * 30, "true", "null", '"]"', "[1]", "[", "]", "", " ", "1 2"]


def test_whatever_is_lifted_equals_what_is_parsed():
    rng, lifter, lifted_bodies = random.Random(0), IdLifter(), 0
    for _ in range(1000):
        items = [str(rng.randrange(2 ** rng.choice([4, 17, 32]))) for _ in range(300)]
        if is_odd := rng.random() < 0.5:
            items[rng.choice([0, 1, 150, -1])] = rng.choice(ODD)
        ids = rng.choice([",", ", ", ",\n"]).join(items)
        body = f'{{"model": "m", "prompt":{rng.choice(["", " "])}[{ids}], "stop": ["]"]}}'.encode()
        lifted = lifter.lift(body)
        assert lifted or is_odd
        if lifted:
            lifted_bodies += 1
            fields, packed = lifted
            whole = msgspec.json.decode(body)
            assert {**fields, "prompt": list(unpack_ids(packed.token_ids))} == whole
            assert packed.largest == max(msgspec.convert(whole["prompt"], list[int]))
    assert lifted_bodies > 400


@pytest.mark.parametrize(
    "body",
    [
        f'{{"metadata": {{"prompt": {IDS}}}, "prompt": "text"}}',
        f'{{"metadata": {{"prompt": {IDS}}}}}',
        f'{{"a\\"prompt": {IDS}, "prompt": "text"}}',
        f'{{"prompt": {IDS}, "prompt": "the last one counts"}}',
        f'[{{"prompt": {IDS}}}]',
        f'{{"prompt": {IDS[:-1]}',
        f'{{"prompt": {IDS}, "deep": {"[" * 100_000}}}',
    ],
    ids=range(7),
)
def test_only_the_bodys_own_prompt_is_lifted(body):
    assert IdLifter().lift(body.encode()) is None
