"""Puts the kernels in place of transformers' norms, routers and experts. They are known by their classes' names."""

from typing import Any

import torch
from torch import Tensor, nn

from warmroute_workers.engine.gpu.kernels import experts, rows


def replace_modules(body: nn.Module) -> None:
    """What no kernel can stand in for is left as it is."""
    for name, child in body.named_children():
        if replacement := _replacement(child):
            setattr(body, name, replacement)
        else:
            replace_modules(child)


def _replacement(module: Any) -> nn.Module | None:
    kind = type(module).__name__
    if kind in ("Gemma3RMSNorm", "Qwen3NextRMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
        return _Norm(1 + module.weight.data.float(), module.eps)
    if kind in ("GptOssRMSNorm", "Qwen2MoeRMSNorm"):
        return _Norm(module.weight.data, module.variance_epsilon)
    if kind.endswith("RMSNormGated") and module.activation == "silu":
        return _Norm(module.weight.data, module.variance_epsilon)
    if kind.endswith("TopKRouter"):
        return _Router(module)
    if kind == "GptOssExperts":
        return _Experts(_gpt_oss_weights(module))
    if kind.endswith("Experts") and module.config.hidden_act == "silu":
        return _Experts(experts.Weights(module.gate_up_proj.data.contiguous(), module.down_proj.data.contiguous()))
    return None


class _Norm(nn.Module):
    def __init__(self, weight: Tensor, epsilon: float) -> None:
        super().__init__()
        self._weight = weight
        self._epsilon = epsilon

    def forward(self, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
        return rows.rms_norm(inputs, self._weight, self._epsilon, gate=gate)


class _Router(nn.Module):
    def __init__(self, router: Any) -> None:
        super().__init__()
        self._weight = router.weight.data
        self._bias = getattr(router, "bias", None)
        self._choices = router.top_k
        self._sums_to_one = getattr(router, "norm_topk_prob", True)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = nn.functional.linear(inputs, self._weight, self._bias)
        return logits, *experts.route(logits, self._choices, sums_to_one=self._sums_to_one)


class _Experts(nn.Module):
    def __init__(self, weights: experts.Weights) -> None:
        super().__init__()
        self._weights = weights

    def forward(self, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        return experts.mix(inputs, chosen, shares, self._weights)


def _gpt_oss_weights(module: Any) -> experts.Weights:
    """Its matrices are [input, output], and the gate's outputs alternate with the others. This empties `module`."""

    def take(name: str) -> Tensor:
        tensor: Tensor = getattr(module, name).data
        delattr(module, name)  # So that no more than one layer's weights exist twice.
        return tensor

    def gate_first(outputs: Tensor) -> Tensor:
        return torch.cat((outputs[:, ::2], outputs[:, 1::2]), dim=1).contiguous()

    return experts.Weights(
        gate_first(take("gate_up_proj").mT),
        take("down_proj").mT.contiguous(),
        gate_first(take("gate_up_proj_bias")),
        take("down_proj_bias"),
        sharpness=module.alpha,
        limit=module.limit,
    )
