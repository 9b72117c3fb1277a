from collections import Counter

import pytest
import torch

from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.engine.sampler import plan_sample
from warmroute_workers.engine.upload import Upload

PROBABILITIES = [0.05, 0.4, 0.1, 0.25, 0.2]
DRAWS = 6000


def sequence(position=1, index=0, **sampling):
    return Sequence([0] * position, 1, None, Sampling(1, **{"temperature": 1.0, **sampling}), index)


def sample(logits, sequences):
    return plan_sample(sequences, [0] * len(sequences), logits.shape[1], Upload(logits.device))(logits)


def assert_follows(tokens, weights):
    counts = Counter(tokens.tolist())
    for token, weight in enumerate(weights):
        share = weight / sum(weights)
        assert abs(counts[token] - DRAWS * share) <= 4 * (DRAWS * share * (1 - share)) ** 0.5


@pytest.fixture
def logits(device):
    return torch.tensor(PROBABILITIES, device=device).log().expand(DRAWS, -1)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, [p**2 for p in PROBABILITIES]),
        ({"temperature": 1e300}, [1] * 5),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_k": 1000}, PROBABILITIES),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(logits, sampling, weights):
    assert_follows(sample(logits, [sequence(seed=seed, **sampling) for seed in range(DRAWS)]), weights)


@pytest.mark.parametrize("varied", ["position", "index"])
def test_positions_and_samples_draw_independently(logits, varied):
    assert_follows(sample(logits, [sequence(**{varied: 1 + number}) for number in range(DRAWS)]), PROBABILITIES)


def test_a_draw_does_not_depend_on_the_rest_of_its_batch(device):
    logits = torch.randn(60, 500, generator=torch.Generator().manual_seed(0)).to(device)
    settings = [{}, {"temperature": 0}, {"top_k": 7}, {"top_p": 0.8}]
    sequences = [sequence(seed=-row, **settings[row % 4]) for row in range(60)]
    alone = [sample(logits[row : row + 1], [sequences[row]]).item() for row in range(60)]
    assert sample(logits, sequences).tolist() == alone
