import pytest
import torch
from torch.nn.functional import rms_norm, silu

from warmroute_workers.engine.gpu.kernels import rows


@pytest.fixture
def noise(device):
    torch.manual_seed(0)
    return lambda dtype, *shape: torch.randn(shape).to(device, dtype)


def norm_of(values, weight):
    return rms_norm(values.double(), weight.shape[-1:], eps=0.5) * weight


@pytest.mark.parametrize("shape", [(3, 2, 24), (70, 1, 64), (2, 1, 2880)])
def test_a_norm_follows_the_definition_with_an_update_or_a_gate(shape, noise, tolerances):
    for dtype, tolerance in tolerances.items():
        values, update, weight = noise(dtype, *shape), noise(dtype, *shape), noise(dtype, shape[2]) / 2
        gate = noise(dtype, shape[0], 2, *shape[1:])[:, 1] / 2
        assert (rows.rms_norm(gate, weight, 0.5) - norm_of(gate, weight)).abs().max() < tolerance
        expected = norm_of(values, weight) * silu(gate.double())
        assert (rows.rms_norm(values, weight, 0.5, gate=gate) - expected).abs().max() < tolerance
        total = values + update
        assert (rows.rms_norm(values, weight, 0.5, update=update) - norm_of(total, weight)).abs().max() < tolerance
        assert torch.equal(values, total)


@pytest.mark.parametrize("has_norms", [False, True])
def test_rotation_follows_the_definition_and_leaves_the_values(has_norms, noise, tolerances):
    for dtype, tolerance in tolerances.items():
        heads, angles = noise(dtype, 3, 13, 24), noise(dtype, 3, 1, 12)
        weights = noise(dtype, 11, 24) / 2 if has_norms else None
        first, second = (norm_of(heads[:, :11], weights) if has_norms else heads[:, :11].double()).chunk(2, dim=2)
        cos, sin, values = angles.cos(), angles.sin(), heads[:, 11:].clone()
        rows.rotate(heads, 11, torch.cat((cos, cos), dim=2), torch.cat((-sin, sin), dim=2), weights, 0.5)
        expected = torch.cat((first * cos - second * sin, second * cos + first * sin), dim=2)
        assert (heads[:, :11] - expected).abs().max() < tolerance
        assert torch.equal(heads[:, 11:], values)


def test_the_gate_follows_the_definition(noise, tolerances):
    for dtype, tolerance in tolerances.items():
        gate_up = noise(dtype, 3, 2 * 2100) / 2
        gate, up = gate_up.double().chunk(2, dim=1)
        assert (rows.silu_gate(gate_up) - silu(gate) * up).abs().max() < tolerance
