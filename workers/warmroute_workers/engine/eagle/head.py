"""A draft head's forward pass: from the model's *features* at one position and the next token, to the token after.

- EAGLE joins the token's embedding and the model's last hidden state in `fc`, and runs Llama layers on that. The
  first has no norm in front, and there is none at the end.
- EAGLE-3 joins several of the model's hidden states in `fc`. Its first layer attends over the embedding and the
  features side by side. It may predict over a part of the vocabulary, whose ids are their place plus `d2t`.

To guess further, a head takes its own output for the model's features.
"""

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import embedding
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from warmroute_proto.errors import StartError, one_line
from warmroute_workers.engine.attention import PagedStep
from warmroute_workers.engine.decoders import Hidden
from warmroute_workers.engine.eagle.files import HeadFiles, UnfitHeadError
from warmroute_workers.engine.fused import Attention, Mlp, Norm, Rotation, Transform
from warmroute_workers.engine.linear import fast_linear
from warmroute_workers.engine.model import Model


def load_head(files: HeadFiles, model: Model, first_layer: int) -> "Head":
    """Its layers are numbered from `first_layer`. This empties `files.tensors`. Raises StartError."""
    try:
        head = Head(files, model, first_layer)
        if files.tensors:
            raise UnfitHeadError(f"it has {min(files.tensors)}, which is no part of a head that we can run")
    except (UnfitHeadError, torch.OutOfMemoryError) as error:
        raise StartError(f"draft head {files.source!r}: {one_line(error)}") from None
    return head


class _Weights:
    """Hands out each tensor once, if it has the shape that the head's settings imply."""

    def __init__(self, files: HeadFiles, like: Tensor) -> None:
        self._tensors, self._epsilon, self._like = files.tensors, files.settings.rms_norm_eps, like

    def has(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self._tensors.pop(name, None)) is None:
            raise UnfitHeadError(f"it lacks {name}")
        if tensor.shape != shape:
            raise UnfitHeadError(f"{name} has shape {tuple(tensor.shape)}, but its config and the model need {shape}")
        return tensor.to(self._like.device, dtype or self._like.dtype)

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self.take(f"{name}.weight", size), self._epsilon)

    def optional_norm(self, name: str, size: int) -> Transform:
        return self.norm(name, size) if self.has(f"{name}.weight") else _same

    def linear(self, inputs: int, outputs: dict[str, int]) -> Transform:
        """The named layers, side by side."""
        has_bias = any(self.has(f"{name}.bias") for name in outputs)
        layers = [nn.Linear(inputs, size, has_bias, device="meta") for size in outputs.values()]
        for name, layer in zip(outputs, layers, strict=True):
            own = {part: self.take(f"{name}.{part}", *tensor.shape) for part, tensor in layer.named_parameters()}
            layer.load_state_dict(own, assign=True)
        return fast_linear(*layers).forward


class Head:
    def __init__(self, files: HeadFiles, model: Model, first_layer: int) -> None:
        """Raises UnfitHeadError."""
        settings, weights = files.settings, _Weights(files, model.embeddings)
        size, (vocab_size, model_size) = settings.hidden_size, model.embeddings.shape
        self._settings, self._is_eagle3 = settings, files.is_eagle3
        self.kv_shapes = ((2, settings.kv_heads, settings.head_dimensions),) * settings.num_hidden_layers
        is_complete = weights.has("embed_tokens.weight") and weights.has("lm_head.weight")
        if size != model_size and not (files.taps and is_complete):
            raise UnfitHeadError(f"its hidden size is {size}, but it shares tensors with a model of {model_size}")

        self._embeddings = model.embeddings
        if weights.has("embed_tokens.weight"):
            own = weights.take("embed_tokens.weight", vocab_size, size)
            self._embeddings = model.embeddings if torch.equal(own, model.embeddings) else own
        tapped_size = len(files.taps) * model_size
        self._tap_norms = [weights.optional_norm(f"fc_norm.{tap}", model_size) for tap in range(len(files.taps))]
        self._input_norm = weights.optional_norm("input_norm", tapped_size)
        if files.is_eagle3 and not files.taps:
            files.tensors.pop("fc.weight", None)  # Some were saved with one that they never used.
        else:
            self._join = weights.linear(tapped_size or 2 * size, {"fc": size})

        self._rotary = _rotary(files).to(model.embeddings.device)
        self._layers = [_layer(files, weights, layer, first_layer) for layer in range(settings.num_hidden_layers)]
        self._feature_norm = weights.norm("layers.0.hidden_norm", size) if files.is_eagle3 else _same
        self._last_norm = weights.norm("norm", size) if files.is_eagle3 else _same

        draft_size = settings.draft_vocab_size or vocab_size
        self._predict: Transform = model.head
        if weights.has("lm_head.weight") or draft_size != vocab_size:
            self._predict = weights.linear(size, {"lm_head": draft_size})
        self._token_ids = None
        if weights.has("d2t") or draft_size != vocab_size:
            offsets = weights.take("d2t", draft_size, dtype=torch.int64)
            self._token_ids = offsets + torch.arange(draft_size, device=offsets.device)
            for token in self._token_ids.aminmax():
                if not 0 <= token < vocab_size:
                    raise UnfitHeadError(f"d2t leads to token {token}, but the model's vocabulary has {vocab_size}")

    def features(self, hidden: Hidden, rows: Tensor) -> Tensor:
        if not hidden.tapped:
            return hidden.last[rows]
        joined = self._input_norm(torch.cat([tapped[rows] for tapped in hidden.tapped], dim=1))
        parts = joined.chunk(len(self._tap_norms), dim=1)
        return self._join(torch.cat([norm(part) for norm, part in zip(self._tap_norms, parts, strict=True)], dim=1))

    def advance(self, token_ids: Tensor, features: Tensor, positions: Tensor, step: PagedStep) -> Tensor:
        """Write the KV of each position's features and next token. Returns the features of the positions after."""
        embedded = embedding(token_ids, self._embeddings)
        rotation = Rotation.at(positions, self._rotary, embedded)
        hidden = features if self._is_eagle3 else self._join(torch.cat((embedded, features), dim=1))
        for number, (norm, attention, mlp_norm, mlp) in enumerate(self._layers):
            if self._is_eagle3 and number == 0:
                normed = self._feature_norm(hidden)
                rows = torch.cat((norm(embedded), normed), dim=1)
                hidden = normed if self._settings.norm_before_residual else hidden
            else:
                rows = norm(hidden)
            hidden = hidden + attention(rows, rotation, step)
            hidden += mlp(mlp_norm(hidden))
        return self._last_norm(hidden) if self._settings.norm_output else hidden

    def logits(self, features: Tensor) -> Tensor:
        """Over the model's vocabulary, from what `advance` returned."""
        logits = self._predict(features if self._settings.norm_output else self._last_norm(features))
        logits *= self._settings.logit_scale
        if self._token_ids is None:
            return logits
        return logits.new_full((len(logits), self._settings.vocab_size), -torch.inf).index_copy_(
            1, self._token_ids, logits
        )


def _layer(files: HeadFiles, weights: _Weights, layer: int, first_layer: int) -> tuple[Transform, Attention, Norm, Mlp]:
    settings, name = files.settings, f"layers.{layer}"
    size, inner, dimensions = settings.hidden_size, settings.intermediate_size, settings.head_dimensions
    queries, keys = settings.num_attention_heads * dimensions, settings.kv_heads * dimensions
    if settings.hidden_act not in ACT2FN:
        raise UnfitHeadError(f"hidden_act {settings.hidden_act!r} is not supported")
    projections = {f"{name}.self_attn.{part}_proj": queries if part == "q" else keys for part in "qkv"}
    normed_parts = "qk" if weights.has(f"{name}.self_attn.q_norm.weight") else ""
    attention = Attention(
        first_layer + layer,
        query_key_value=weights.linear(2 * size if files.is_eagle3 and layer == 0 else size, projections),
        out=weights.linear(queries, {f"{name}.self_attn.o_proj": size}),
        heads=settings.num_attention_heads,
        kv_heads=settings.kv_heads,
        head_dimensions=dimensions,
        window=settings.window(layer),
        head_norms=tuple(weights.norm(f"{name}.self_attn.{part}_norm", dimensions) for part in normed_parts),
    )
    mlp_norm = weights.norm(f"{name}.post_attention_layernorm", size)
    mlp = Mlp(
        weights.linear(size, {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}),
        weights.linear(inner, {f"{name}.mlp.down_proj": size}),
        settings.hidden_act,
        like=mlp_norm.weight,
    )
    norm = weights.norm(f"{name}.input_layernorm", size) if files.is_eagle3 or layer else _same
    return norm, attention, mlp_norm, mlp


def _rotary(files: HeadFiles) -> nn.Module:
    settings = files.settings
    sizes = {"head_dim": settings.head_dimensions, "max_position_embeddings": settings.max_position_embeddings}
    try:
        return LlamaRotaryEmbedding(transformers.LlamaConfig.from_dict({**sizes, "rope_parameters": settings.rope}))
    except Exception as error:  # Transformers' checks raise many types.
        raise UnfitHeadError(f"its rope settings are malformed: {one_line(error)}") from None


def _same(rows: Tensor) -> Tensor:
    return rows
