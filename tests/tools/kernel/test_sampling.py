import pytest
import torch

from tests.workers.engine.test_sampler import sample, sequence
from warmroute_workers.engine.gpu import support

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.3, "top_p": 0.9},
    {"temperature": 3.0, "top_k": 20},
    {"top_k": 50, "top_p": 0.7},
    {"top_k": 1},
    {"top_p": 1e-300},
    {"temperature": 1e300, "top_k": 5},
]


@pytest.mark.parametrize("vocab_size", [300, 20_001])
def test_the_kernel_draws_the_portable_samplers_tokens(vocab_size, device, monkeypatch):
    rows = 48 if device == "cpu" else 800
    logits = 2 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0)).to(device)
    logits[::3, 5:-9] = -torch.inf
    sequences = [sequence(seed=row - 9, **SETTINGS[row % len(SETTINGS)]) for row in range(rows)]
    tokens = sample(logits, sequences)
    assert (tokens != logits.argmax(dim=1)).sum() > rows / 4
    monkeypatch.setattr(support, "_KERNEL_DEVICES", ())
    assert tokens.tolist() == sample(logits, sequences).tolist()


def test_logits_that_tie_with_the_last_of_the_top_k_are_kept(device):
    logits = torch.tensor([0, 3, 2, 2, 1.9], dtype=torch.float16, device=device).expand(60, -1)
    assert set(sample(logits, [sequence(seed=seed, top_k=2) for seed in range(60)]).tolist()) == {1, 2, 3}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token(value, device):
    logits = torch.full((len(SETTINGS), 300), value, device=device)
    logits[::2, 7] = 0
    assert set(sample(logits, [sequence(**settings) for settings in SETTINGS]).tolist()) <= set(range(300))
