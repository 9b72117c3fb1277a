"""Linear layers with their weights laid out for the device.

On a CPU, decoding waits for memory, so the layout of the weights sets its speed. Our own kernel needs AVX-512.
Torch's for packed weights are private and missing from some builds. The plain layer is the fallback for all.
"""

import math
import os
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from warmroute_workers.engine.cpu.support import has_kernels

# oneDNN keeps about 2 MB for every token count that it has seen, unless its caches are bounded.
_ONEDNN_CACHE_LIMITS = {"LRU_CACHE_CAPACITY": "128", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128"}
_FLOAT16_TOP_EXPONENT = 15


class PlainLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = weight, bias

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.linear(rows, self._weight, self._bias)


class PackedLinear(nn.Module):
    """Weights in oneDNN's blocked layout, in their own dtype."""

    @staticmethod
    def fits(weight: Tensor) -> bool:
        if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
            return False
        if weight.dtype is torch.bfloat16:
            return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
        return weight.dtype is torch.float32

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None), bias
        self._run = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self._run(rows, self._weight, self._bias, "none", [], "")
        return output


class NarrowLinear(nn.Module):
    """Float32 arithmetic on weights that are kept in 16 bits, which halves what a step reads from memory.

    Most checkpoints are saved in 16 bits, so their weights lose nothing by this. A power of two moves them
    into float16's range, and the layer is used only if every weight then comes back bit for bit.
    """

    @classmethod
    def fits(cls, weight: Tensor) -> bool:
        engine_fits = torch.backends.quantized.engine in ("x86", "fbgemm")
        if not engine_fits or not hasattr(torch.ops.quantized, "linear_prepack_fp16"):
            return False
        scale = cls._scale(weight)
        # In slices, to stay in the processor's cache and to leave early.
        return all(torch.equal((part := rows.float() * scale).half().float(), part) for rows in weight.split(256))

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        scale = self._scale(weight)
        scaled_bias = None if bias is None else bias.float() * scale
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float().contiguous() * scale, scaled_bias)
        self._unscale = torch.tensor(1 / scale)
        self._run = torch.ops.quantized.linear_dynamic_fp16.default

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self._run(rows.float(), self._packed)
        return output.mul_(self._unscale).to(rows.dtype)

    @staticmethod
    def _scale(weight: Tensor) -> float:
        lowest, highest = weight.aminmax()
        exponent = math.frexp(max(-lowest.item(), highest.item()))[1]
        return math.ldexp(1.0, min(max(_FLOAT16_TOP_EXPONENT - exponent, 0), 32))


class MakeLinear(Protocol):
    def __call__(self, *layers: nn.Module) -> nn.Module:
        """One layer whose output is that of `layers`, side by side."""


def is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Conv1D)


def fast_linear(*layers: nn.Module) -> nn.Module:
    """One layer whose output is that of `layers`, side by side."""
    weights = [weight_of(layer) for layer in layers]
    biases = [layer.bias.data for layer in layers if isinstance(layer.bias, Tensor)]
    weight = torch.cat(weights) if len(weights) > 1 else weights[0]
    bias = torch.cat(biases) if biases else None
    if weight.device.type == "cpu":
        for name, value in _ONEDNN_CACHE_LIMITS.items():  # Torch's own products use it too, as in a MoE's experts.
            os.environ.setdefault(name, value)
        # A CPU that has bfloat16 arithmetic is fastest with it.
        kinds = (NarrowLinear, PackedLinear) if weight.dtype is torch.float32 else (PackedLinear, NarrowLinear)
        if has_kernels(weight.device, weight.dtype):
            from warmroute_workers.engine.cpu.linear import KernelLinear

            if KernelLinear.fits(weight):
                return KernelLinear(weight, bias)
        for kind in kinds:
            if kind.fits(weight):
                return kind(weight, bias)
    return PlainLinear(weight, bias)


def replace_linears(module: nn.Module, make_linear: MakeLinear) -> None:
    for parent in list(module.modules()):
        for name, child in list(parent.named_children()):
            if is_linear(child):
                setattr(parent, name, make_linear(child))


def weight_of(layer: nn.Module) -> Tensor:
    """As [output, input]. GPT-2 keeps its weights the other way round."""
    weight = layer.get_parameter("weight").data
    return weight.T if isinstance(layer, Conv1D) else weight
