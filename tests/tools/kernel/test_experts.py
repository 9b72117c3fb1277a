import copy

import pytest
import torch
import transformers
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from warmroute_workers.engine.gpu.kernels.experts import route
from warmroute_workers.engine.gpu.modules import replace_modules

SIZES = {"hidden_size": 72, "num_experts_per_tok": 3, "experts_implementation": "eager"}
QWEN = {"num_experts": 5, "moe_intermediate_size": 136, **SIZES}
BLOCKS = {
    "qwen": lambda: Qwen3MoeSparseMoeBlock(transformers.Qwen3MoeConfig(norm_topk_prob=True, **QWEN)),
    "qwen with shares of all": lambda: Qwen3MoeSparseMoeBlock(transformers.Qwen3MoeConfig(**QWEN)),
    "gpt-oss": lambda: GptOssMLP(
        transformers.GptOssConfig(num_local_experts=5, intermediate_size=136, swiglu_limit=1.0, **SIZES)
    ),
}


@pytest.mark.parametrize("tokens", [1, 33, 150])
@pytest.mark.parametrize("kind", BLOCKS)
@torch.inference_mode()
def test_a_block_of_experts_equals_transformers(kind, tokens, device, tolerances):
    for dtype, tolerance in tolerances.items():
        torch.manual_seed(0)
        block = BLOCKS[kind]().to(device, dtype)
        for parameter in block.parameters():
            parameter.normal_(std=0.1)
        inputs = torch.randn(1, tokens, 72).to(device, dtype)
        # Scores that are exact and far apart, so that rounding picks no other expert.
        router = block.router if kind == "gpt-oss" else block.gate
        router.weight.copy_(torch.eye(5, 72))
        inputs[0, :, :5] = torch.rand(tokens, 5).argsort(dim=1)
        expected = copy.deepcopy(block).float()(inputs.float())[0]
        replace_modules(block)
        assert not list(block.experts.parameters())
        assert (block(inputs)[0] - expected).abs().max() < 2 * tolerance


def test_a_row_of_nan_chooses_experts_that_exist_once_each(device):
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf, 1, torch.nan, -torch.inf, torch.nan]], device=device)
    for chosen in route(logits, 4, sums_to_one=True)[1].tolist():
        assert len(set(chosen) & set(range(5))) == 4
