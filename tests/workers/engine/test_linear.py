import platform

import pytest
import torch

from warmroute_workers.engine.linear import NarrowLinear, PackedLinear, PlainLinear


@pytest.mark.parametrize("rows", [1, 8, 70])
@pytest.mark.parametrize(
    "kind", [PlainLinear, PackedLinear, NarrowLinear] if platform.machine() == "x86_64" else [PlainLinear]
)
def test_each_layout_that_this_machine_has_is_exact_to_float32(kind, rows):
    torch.manual_seed(0)
    weight, bias, inputs = (
        (torch.randn(90, 70) * 1e-4).bfloat16().float(),
        torch.randn(90) * 1e-4,
        torch.randn(rows, 70),
    )
    assert kind is PlainLinear or kind.fits(weight)
    layer = kind(weight, bias)
    exact = inputs.double() @ weight.double().T + bias
    assert (layer(inputs) - exact).abs().max() < 1e-6 * exact.abs().max()


@pytest.mark.parametrize("value", [1 + 2**-20, 2**-45, float("nan")])
def test_weights_are_never_narrowed_at_a_loss(value):
    weight = torch.ones(600, 8)
    weight[599, 7] = value
    assert not NarrowLinear.fits(weight)
