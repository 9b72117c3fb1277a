"""Predictions against real vLLM servers with small random hybrids, in other settings than those of the recordings."""

import random

import pytest

from tests.real_vllm.servers import BYTE_HASHES, Server, serve_in_front
from tests.support.cluster import GREEDY
from tests.support.models import write_hybrid
from warmroute import Client

pytestmark = pytest.mark.timeout(1500)

WINDOW = ("--block-size", 64, "--prefix-cache-retention-interval", 256, "--num-gpu-blocks-override", 121)
STATES = ("--block-size", 128, "--prefix-match-unit", 32, "--num-gpu-blocks-override", 61)
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [("gemma3_text", {"sliding_window": 150}, WINDOW), ("qwen3_next", LINEAR, STATES)],
    ids=["window", "states"],
)
def test_every_hit_is_predicted_while_the_cache_evicts(tmp_path, kind, settings, flags):
    model = write_hybrid(tmp_path, kind, head_dim=64, saved_dtype="bfloat16", **settings)
    rng, counts = random.Random(0), []
    prompts = [rng.choices(range(300, 1800), k=500) for _ in range(4)]
    with serve_in_front(model, [Server(flags, BYTE_HASHES)]) as serve, Client(serve.grpc_address()) as client:
        for _ in range(60):
            earlier = rng.choice(prompts[-8:])[:900]
            shared = earlier[: rng.choice([len(earlier), len(earlier), rng.randrange(1, len(earlier) + 1)])]
            prompt = shared + rng.choices(range(300, 1800), k=rng.choice([0, 1, 40, 200]))
            reply = client.generate([prompt], max_tokens=rng.choice([1, 8]), **GREEDY)
            prompts.append(prompt + reply.choices[0].token_ids)
            counts += [(usage.cached_tokens, usage.predicted_cached_tokens) for usage in reply.usage.prompts]
    assert [predicted for _, predicted in counts] == [cached for cached, _ in counts]
    assert len({cached for cached, _ in counts}) > 4
