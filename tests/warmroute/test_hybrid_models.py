"""Generated hybrid checkpoints behind `warmroute serve`, against plain transformers."""

import random

import pytest

from tests.support.cluster import GREEDY
from tests.support.commands import FREE_PORTS, Command
from tests.support.models import write_hybrid
from tests.support.waiting import block_until
from tests.workers.engine.reference import Reference
from warmroute import Client

CACHE_TOKENS = 512


def check(client, reference, prompts, max_tokens=6):
    """Returns each prompt's cached tokens, which were predicted."""
    generation = client.generate(prompts, max_tokens=max_tokens, logprobs=0, **GREEDY)
    for prompt, choice in zip(prompts, generation.choices, strict=True):
        best = reference.logits(prompt + choice.token_ids).log_softmax(dim=-1)[len(prompt) - 1 : -1].max(dim=-1)
        assert choice.token_ids == best.indices.tolist()
        assert [entry.logprob for entry in choice.logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
    cached = [usage.cached_tokens for usage in generation.usage.prompts]
    assert cached == [usage.predicted_cached_tokens for usage in generation.usage.prompts]
    return cached


@pytest.mark.parametrize(("kind", "step"), [("gpt_oss", 8), ("gemma3_text", 8), ("qwen3_next", 2)])
def test_output_is_exact_whatever_the_cache_holds(tmp_path, kind, step):
    rng, folder = random.Random(0), write_hybrid(tmp_path, kind)
    reference = Reference(folder, "cpu")
    flags = ("--workers", 1, "--block-size", 8, "--hash-unit", step, "--kv-cache-tokens", CACHE_TOKENS)

    def text(tokens):
        return rng.choices(range(2, 2000), k=tokens)

    with Command("serve", folder, *flags, *FREE_PORTS) as serve, Client(serve.grpc_address()) as client:
        first = text(95)
        warm = 94 // step * step
        assert [check(client, reference, [first]) for _ in range(2)] == [[0], [warm]]

        # The third prompt with a common start resumes where they part: inside a block, with partial hits.
        assert [check(client, reference, [first[:61] + text(30)]) for _ in range(2)] == [[0], [61 // step * step]]

        second = first + text(60)
        assert check(client, reference, [text(70), second, text(1), first]) == [0, warm, 0, warm]

        # A later turn keeps full attention in use, while the window or state at the first turn's end grows old.
        def first_lost_its_resume_point():
            check(client, reference, [second])
            client.generate(text(100), max_tokens=1)
            (match,) = client.explain([first]).prompts[0].workers
            return match.matched_tokens >= 88 and match.predicted_cached_tokens < warm

        block_until(first_lost_its_resume_point)
        assert check(client, reference, [first]) < [warm]

        check(client, reference, [text(60) for _ in range(12)], max_tokens=60)
        (status,) = client.status().workers
        assert status.preemptions > 0
        assert (status.kv_cache_tokens, status.kv_pinned_tokens) == (CACHE_TOKENS, 0)
