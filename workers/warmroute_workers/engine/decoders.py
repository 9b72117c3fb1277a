"""Two ways from a step's token ids to its hidden states, both over the paged cache.

A *tap* is the number of a layer whose input a draft head reads. One past the last layer is that layer's output.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.delta_net import PagedDeltaNet
from warmroute_workers.engine.fused import Attention, Mlp, Norm, Rotation, Transform
from warmroute_workers.engine.linear import MakeLinear, replace_linears
from warmroute_workers.engine.states import States


class Hidden(NamedTuple):
    """Each is [token, hidden]."""

    last: Tensor
    tapped: list[Tensor]
    """In the order of the layers."""


class Decoder(Protocol):
    state_floats: int
    """The size of a recurrent layer's state, if the model has such layers."""

    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep, states: States) -> Hidden:
        """Takes [token]."""


class StockDecoder:
    """Transformers' own forward pass. It fits any model whose attention goes through `AttentionInterface`."""

    def __init__(self, body: Any, make_linear: MakeLinear, taps: tuple[int, ...]) -> None:
        layers, last_norm = (body.h, body.ln_f) if hasattr(body, "ln_f") else (body.layers, body.norm)
        self.state_floats = 0
        for layer in layers:
            if hasattr(layer, "linear_attn"):
                layer.linear_attn = PagedDeltaNet(layer.linear_attn, make_linear)
                self.state_floats = layer.linear_attn.rule.state_floats
        replace_linears(body, make_linear)
        self._body = body
        self._tapped: list[Tensor] = []
        for tap in taps:
            [*layers, last_norm][tap].register_forward_pre_hook(self._tap)

    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep, states: States) -> Hidden:
        self._tapped = []
        output = self._body(
            input_ids=token_ids[None], position_ids=positions[None], use_cache=False, paged_step=step, state_step=states
        )
        return Hidden(output.last_hidden_state[0], self._tapped)

    def _tap(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._tapped.append(inputs[0][0])


class FusedDecoder:
    """The Llama family's forward pass in a third of the operations.

    On a small model the dispatch of each operation takes a large part of a decode step. The weights, the rotary
    embedding, the activation and any experts still come from transformers.
    """

    MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
    state_floats = 0

    def __init__(self, body: Any, make_linear: MakeLinear, taps: tuple[int, ...]) -> None:
        self._embed = body.embed_tokens
        self._rotary = body.rotary_emb
        self._taps = taps
        self._first_norm, *later_norms = map(_norm, [*(layer.input_layernorm for layer in body.layers), body.norm])
        # One at a time, so that no more than one layer's weights exist twice.
        self._layers = [_fuse(body.layers.pop(0), norm, body.config, make_linear) for norm in later_norms]

    def __call__(self, token_ids: Tensor, positions: Tensor, step: PagedStep, states: States) -> Hidden:
        hidden, tapped = self._embed(token_ids), []
        rotation = Rotation.at(positions, self._rotary, hidden)
        rows = self._first_norm(hidden)
        for number, (attention, mlp_norm, mlp, next_norm) in enumerate(self._layers):
            if number in self._taps:
                tapped.append(hidden.clone())
            rows = mlp_norm.after_adding(hidden, attention(rows, rotation, step))
            rows = next_norm.after_adding(hidden, mlp(rows))
        if len(self._layers) in self._taps:
            tapped.append(hidden)
        return Hidden(rows, tapped)


def _norm(norm: Any) -> Norm:
    return Norm(norm.weight.data, norm.variance_epsilon)


def _fuse(layer: Any, next_norm: Norm, config: Any, make_linear: MakeLinear) -> tuple[Attention, Norm, Transform, Norm]:
    own, mlp = layer.self_attn, layer.mlp
    # Qwen has a window for each layer and Mistral one for all. Llama ignores the setting.
    shared_window = config.sliding_window if config.model_type == "mistral" else None
    attention = Attention(
        own.layer_idx,
        query_key_value=make_linear(own.q_proj, own.k_proj, own.v_proj).forward,
        out=make_linear(own.o_proj).forward,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dimensions=own.head_dim,
        window=getattr(own, "sliding_window", shared_window),
        head_norms=(_norm(own.q_norm), _norm(own.k_norm)) if hasattr(own, "q_norm") else (),
    )
    mlp_norm = _norm(layer.post_attention_layernorm)
    if hasattr(mlp, "experts"):
        return attention, mlp_norm, lambda rows: mlp(rows[None])[0], next_norm
    gate_up = make_linear(mlp.gate_proj, mlp.up_proj).forward
    down = make_linear(mlp.down_proj).forward
    return attention, mlp_norm, Mlp(gate_up, down, config.hidden_act, like=mlp_norm.weight), next_norm
