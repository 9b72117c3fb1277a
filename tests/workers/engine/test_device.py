"""What a worker makes of a machine's GPU and a checkpoint's dtype. Neither needs a GPU."""

import warnings

import pytest
import safetensors.torch
import torch

from tests.support.models import write_description
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_workers.engine.device import choose_device, choose_dtype

QWEN3_5 = {"model_type": "qwen3_5", "text_config": {"dtype": "bfloat16"}}


@pytest.mark.parametrize(
    ("config", "stored", "capability", "expected"),
    [
        (QWEN3_5, torch.float32, (9, 0), torch.bfloat16),
        (QWEN3_5, torch.float32, (7, 5), torch.float16),
        ({"torch_dtype": "float16"}, torch.bfloat16, (9, 0), torch.float16),
        ({"model_type": "gpt_oss"}, torch.bfloat16, (9, 0), torch.bfloat16),
        ({"model_type": "gpt2"}, torch.float32, (9, 0), torch.float32),
    ],
)
def test_auto_on_a_gpu_is_the_checkpoints_own_dtype(config, stored, capability, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    checkpoint = Checkpoint.open(write_description(tmp_path, **config))
    weights = {"a": torch.ones(2), "b": torch.ones(9, dtype=stored), "packed": torch.ones(99, dtype=torch.uint8)}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    assert choose_dtype("auto", torch.device("cuda"), checkpoint) is expected
    assert choose_dtype("auto", torch.device("cpu"), checkpoint) is torch.float32


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_a_driver_that_is_too_old_is_named(name, monkeypatch):
    def refuse():
        text = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update"
        warnings.warn(text, stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", refuse)
    with pytest.raises(StartError, match=r"driver on your system is too old \(found version 12040\).*--device cpu$"):
        choose_device(name)
    assert choose_device("cpu").type == "cpu"
