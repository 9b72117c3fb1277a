"""Logprobs from a model's own logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from warmroute_proto.link.jobs import Score
from warmroute_workers.engine.host_copy import HostCopy

LOWEST_LOGPROB = -9999.0
"""JSON has no infinity, and this is what OpenAI sends in its place."""


def score(logits: Tensor, token_ids: Tensor, top_counts: list[int], host: HostCopy) -> Callable[[], list[Score]]:
    """For each row, the logprob of its token, and that many of its likeliest tokens. The result copies them over."""
    logprobs = logits.log_softmax(dim=-1, dtype=torch.float32).nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)
    top = logprobs.topk(min(max(top_counts), logprobs.shape[1]), dim=-1)
    chosen, top_ids, top_values = map(host.later, (logprobs.gather(1, token_ids[:, None]), top.indices, top.values))

    def read() -> list[Score]:
        rows = zip(chosen(), top_ids(), top_values(), top_counts, strict=True)
        return [Score(own, tuple(zip(ids[:count], values, strict=False))) for (own,), ids, values, count in rows]

    return read
