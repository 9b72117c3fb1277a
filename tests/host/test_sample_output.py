import random

import pytest

from tests.support.models import byte_tokenizer, piece_tokenizer
from warmroute_host.sample_output import SampleOutput
from warmroute_host.text_stream import Detokenizer, TextStream
from warmroute_proto.link.jobs import Sampling


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), piece_tokenizer()], ids=["bytes", "pieces"])
def test_the_short_way_gives_the_deltas_of_the_long_one(tokenizer):
    rng, decode, short_ways = random.Random(0), Detokenizer(tokenizer), 0
    for _ in range(200):
        tokens = tokenizer.encode("".join(rng.choices("ab é서", k=12))).ids
        sampling = Sampling(
            1, stop=rng.choice([(), (), ("ab",)]), stop_token_ids=tuple(tokens[rng.randrange(30) :][:1])
        )
        left_tokens = rng.randint(1, 25)
        long, short = (SampleOutput(0, sampling, TextStream(decode, sampling.stop), left_tokens) for _ in range(2))
        for token in tokens:
            delta = short.extend_plainly(token)
            short_ways += delta is not None
            assert (delta or short.extend([token])) == long.extend([token])
            if long.finish_reason:
                break
    assert short_ways > 200
