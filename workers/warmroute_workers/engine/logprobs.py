"""Logprobs from a model's own logits."""

import torch
from torch import Tensor

from warmroute_proto.jobs import Score

LOWEST_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""


def score(logits: Tensor, token_ids: list[int], top_counts: list[int]) -> list[Score]:
    """For each row, the logprob of its token, and that many of its likeliest tokens."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32).nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])[:, 0]
    if not any(top_counts):
        return [Score(logprob) for logprob in chosen.tolist()]
    top = logprobs.topk(min(max(top_counts), logprobs.shape[1]), dim=-1)
    rows = zip(chosen.tolist(), top.indices.tolist(), top.values.tolist(), top_counts, strict=True)
    return [Score(logprob, tuple(zip(ids[:count], values, strict=False))) for logprob, ids, values, count in rows]
