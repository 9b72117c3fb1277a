"""Attention to KV that has been gathered from the cache.

A `query` and a result are [token, head, dimension], with equally many tokens for each span. A `context` is
[key or value, span, KV head, slot, dimension]. A `mask` is added to the scores.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

SINK_DIMENSIONS = 8
"""A sink needs one, but the fast kernels want a multiple of this."""

# Attention that also returns the log of each softmax's sum. It is private to torch, and for CPUs only.
_attend_with_log_sums = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)


def attend_batch(query: Tensor, context: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """`mask` is [span, 1, row, slot], with a row for each token and query head of a KV head."""
    key, value = context.unbind()
    output = scaled_dot_product_attention(_by_kv_head(query, context), key, value, mask, scale=scale)
    return _by_token(output, query)


def attend_tile(query: Tensor, context: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """For one span. `mask` is [token, slot], or None if the span starts its sequence and is plainly causal."""
    # KV heads pose as the batch, and each is shown to its query heads without a copy.
    grouped = query.unflatten(1, (context.shape[2], -1)).permute(1, 2, 0, 3)
    key, value = context.transpose(1, 2).expand(-1, -1, grouped.shape[1], -1, -1)
    output = scaled_dot_product_attention(grouped, key, value, mask, is_causal=mask is None, scale=scale)
    return output.permute(2, 0, 1, 3).reshape(query.shape)


def can_attend_in_two(device: torch.device) -> bool:
    return device.type == "cpu" and _attend_with_log_sums is not None


def attend_partly(query: Tensor, context: Tensor, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    """Like `attend_batch` for a part of what the queries see, with the log of each softmax's sum for `merge`."""
    assert _attend_with_log_sums
    grouped = _by_kv_head(query, context)
    output, log_sums = _attend_with_log_sums(grouped, *context.unbind(), attn_mask=mask, scale=scale)
    return _by_token(output, query), _by_token(log_sums[..., None], query)


def merge(one: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> Tensor:
    """Each softmax counts by its share of both sums."""
    return one[0].float().lerp_(other[0].float(), (other[1] - one[1]).sigmoid_()).to(one[0].dtype)


def with_sink_scores(query: Tensor, scores: Tensor) -> Tensor:
    """A sink is a score that joins a head's softmax and has no value. No public kernel takes one.

    So each query carries its score in a new dimension, which only a key in front of each context picks up.
    """
    widened = pad(query, (0, SINK_DIMENSIONS))
    widened[..., -1] = scores
    return widened


def with_sink_keys(context: Tensor) -> Tensor:
    """They take the place of each context's first slot."""
    widened = pad(context, (0, SINK_DIMENSIONS))
    widened[:, :, :, 0].zero_()[0, :, :, -1] = 1
    return widened


def _by_kv_head(query: Tensor, context: Tensor) -> Tensor:
    """As [span, KV head, row, dimension]. The query heads of one KV head pose as rows, so each key is read once."""
    tokens, (_, spans, kv_heads, _, dimensions) = query.shape[0], context.shape
    if tokens == spans:
        return query.reshape(spans, kv_heads, -1, dimensions)
    return query.reshape(spans, tokens // spans, kv_heads, -1, dimensions).transpose(1, 2).flatten(2, 3)


def _by_token(output: Tensor, query: Tensor) -> Tensor:
    (tokens, heads, _), spans = query.shape, output.shape[0]
    if tokens > spans:
        output = output.unflatten(2, (tokens // spans, -1)).transpose(1, 2)
    return output.reshape(tokens, heads, -1)
