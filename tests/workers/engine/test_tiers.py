"""Blocks leave the device and come back, while other sequences decode and write over their pages."""

import random

import pytest

from tests.support.engines import Driver
from tests.workers.engine.reference import Reference
from tests.workers.engine.test_architectures import write_variant
from warmroute_workers.config import EngineConfig
from warmroute_workers.loading import load_engine


@pytest.mark.parametrize("variant", ["llama", "gemma3_text", "qwen3_next"])
def test_evicted_prompts_answer_from_host_memory_as_in_transformers(variant, device, tmp_path):
    sizes = {"block_tokens": 8, "cache_tokens": 192, "host_cache_gib": 0.05}
    config = EngineConfig(write_variant(tmp_path, variant), device=device, dtype="float32", **sizes)
    driver = Driver(load_engine(config).core)
    rng = random.Random(0)
    prompts = [rng.choices(range(2, 2000), k=41) for _ in range(12)]
    for _ in range(2):
        results = []
        for prompt in prompts:
            results.append(driver.submit(prompt, 4, logprobs=2))
            for _ in range(3):  # All at once would leave no room to save a recurrent state.
                driver.step()
        driver.finish()

    assert [result.cached_tokens for result in results] == [40] * len(prompts)
    assert sum(result.loaded_tokens == 40 for result in results) >= len(prompts) // 2
    reference = Reference(config.model, device)
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_greedy(prompt, result, 4)
