"""Two ways from a step's token ids to its last hidden states, both over the paged cache."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.linear import MakeLinear, replace_linears


class Decoder(Protocol):
    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep) -> Tensor:
        """Takes [token] and returns [token, hidden]."""


class StockDecoder:
    """Transformers' own forward pass. It fits any model whose attention goes through `AttentionInterface`."""

    def __init__(self, body: nn.Module, make_linear: MakeLinear) -> None:
        replace_linears(body, make_linear)
        self._body = body

    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep) -> Tensor:
        output = self._body(input_ids=token_ids[None], position_ids=positions[None], use_cache=False, paged_step=step)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden


class FusedDecoder:
    """The Llama family's forward pass in a third of the operations.

    On a small model the dispatch of each operation takes a large part of a decode step. The weights, the rotary
    embedding and the activation still come from transformers.
    """

    MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

    def __init__(self, body: Any, make_linear: MakeLinear) -> None:
        self._embed, self._rotary, self._norm = body.embed_tokens, body.rotary_emb, _Norm(body.norm)
        self._layers = []
        while len(body.layers):  # One at a time, so that no more than one layer's weights exist twice.
            self._layers.append(_FusedLayer(body.layers.pop(0), body.config, make_linear))

    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep) -> Tensor:
        hidden = self._embed(token_ids)
        cos, sin = (table[0, :, None] for table in self._rotary(hidden, positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()  # With this sign in the table, rotating is a roll.
        for layer in self._layers:
            layer.update(hidden, cos, sin, step)
        return self._norm(hidden)


class _Norm:
    def __init__(self, norm: Any) -> None:
        self._weight, self._epsilon = norm.weight.data, norm.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return rms_norm(rows, rows.shape[-1:], self._weight, self._epsilon)


class _FusedLayer:
    def __init__(self, layer: Any, config: Any, make_linear: MakeLinear) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._number, self._scale, self._head_dimensions = (
            attention.layer_idx,
            attention.scaling,
            attention.head_dim,
        )
        self._heads, self._kv_heads = config.num_attention_heads, config.num_key_value_heads
        # Qwen has a window for each layer and Mistral one for all. Llama ignores the setting.
        shared_window = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", shared_window)
        self._head_norms = (_Norm(attention.q_norm), _Norm(attention.k_norm)) if hasattr(attention, "q_norm") else None
        self._attention_norm, self._mlp_norm = (
            _Norm(layer.input_layernorm),
            _Norm(layer.post_attention_layernorm),
        )
        self._query_key_value = make_linear(attention.q_proj, attention.k_proj, attention.v_proj).forward
        self._attention_out = make_linear(attention.o_proj).forward
        self._gate_up = make_linear(mlp.gate_proj, mlp.up_proj).forward
        self._down = make_linear(mlp.down_proj).forward
        self._activation = nn.SiLU(inplace=True).forward if config.hidden_act == "silu" else mlp.act_fn

    def update(self, hidden: Tensor, cos: Tensor, sin: Tensor, step: PagedStep) -> None:
        """Add this layer's attention and MLP to `hidden`, in place."""
        heads = self._query_key_value(self._attention_norm(hidden)).unflatten(1, (-1, self._head_dimensions))
        query_key = heads[:, : self._heads + self._kv_heads]
        if self._head_norms:
            for part, norm in zip(query_key.tensor_split([self._heads], dim=1), self._head_norms, strict=True):
                part.copy_(norm(part))
        rolled = torch.roll(query_key, self._head_dimensions // 2, dims=-1)
        query_key.mul_(cos).addcmul_(rolled, sin)
        query, key_value = heads.tensor_split([self._heads], dim=1)
        attended = step.attend(self._number, query, key_value.unflatten(1, (2, -1)), self._scale, self._window)
        hidden += self._attention_out(attended.flatten(1))

        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, dim=1)
        hidden += self._down(self._activation(gate) * up)
