"""Scores the prompt by which a router tells whether our engine and an outside server run one model."""

from warmroute_index.hashing import packed_encoding
from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.core.engine_core import EngineCore


def score_prompt(core: EngineCore, token_ids: list[int]) -> tuple[float, ...]:
    """The logprobs of all tokens but the first. It stores no block. Empty if the engine has no room for them."""
    tokens = len(token_ids)
    if not 1 < tokens <= min(core.cache_tokens, core.runner.context_tokens, core.scheduler.limits.tokens):
        return ()
    sequence = Sequence(token_ids, tokens, packed_encoding(), Sampling(max_tokens=1, logprobs=0))
    sequence.score_from = 1
    core.cache.admit(sequence, 0, tokens, tokens)
    core.cache.grow(sequence, tokens)
    core.runner.run([Chunk(sequence, 0, tokens, reserved_end=tokens)])
    core.cache.release(sequence)
    return tuple(score.logprob for score in sequence.prompt_scores)
