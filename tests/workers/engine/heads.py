"""Draft heads with random weights in the published layouts, and a forward pass for them that has no cache."""

import json
from dataclasses import dataclass, field

import safetensors.torch
import torch
from torch.nn.functional import linear, silu

from tests.support.models import TOY_VOCAB_SIZE

MODEL_SIZE, INNER_SIZE, ROPE_THETA, EPSILON = 64, 48, 500.0, 1e-3


@dataclass
class PlainHead:
    taps: tuple | None = None
    """The layers whose inputs an EAGLE-3 head reads. None for EAGLE."""
    size: int = MODEL_SIZE
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 16
    layers: int = 1
    draft_vocab_size: int | None = None
    extras: tuple = ()
    """Optional tensors: embed_tokens, lm_head, bias, qk_norm, fc_norm, input_norm."""
    norm_before_residual: bool = False
    norm_output: bool = False
    window: int | None = None
    rope_factor: float = 1.0
    tensors: dict = field(default_factory=dict)

    def __post_init__(self):
        generator = torch.Generator().manual_seed(1)
        for name, shape in self._shapes().items():
            self.tensors[name] = 0.15 * torch.randn(shape, generator=generator) + ("norm" in name)
        if self.draft_vocab_size:
            chosen = torch.randperm(TOY_VOCAB_SIZE, generator=generator)[: self.draft_vocab_size].sort().values
            self.tensors["d2t"] = chosen - torch.arange(len(chosen))
            self.tensors["t2d"] = torch.isin(torch.arange(TOY_VOCAB_SIZE), chosen)

    def _shapes(self):
        size, is_eagle3, taps = self.size, self.taps is not None, len(self.taps or ())
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        weights = {"norm": [size], "layers.0.hidden_norm": [size]} if is_eagle3 else {"fc": [size, 2 * size]}
        weights |= {"fc": [size, taps * MODEL_SIZE]} if taps else {}
        optional = {
            "embed_tokens": {"embed_tokens": [TOY_VOCAB_SIZE, size]},
            "lm_head": {"lm_head": [self.draft_vocab_size or TOY_VOCAB_SIZE, size]},
            "fc_norm": {f"fc_norm.{tap}": [MODEL_SIZE] for tap in range(taps)},
            "input_norm": {"input_norm": [taps * MODEL_SIZE]},
            "qk_norm": {f"layers.0.self_attn.{part}_norm": [self.head_dim] for part in "qk"},
        }
        for extra in self.extras:
            weights |= optional.get(extra, {})
        for layer in range(self.layers):
            inputs = 2 * size if is_eagle3 and not layer else size
            own = {f"self_attn.{part}_proj": [queries if part == "q" else keys, inputs] for part in "qkv"}
            own |= {"self_attn.o_proj": [size, queries], "post_attention_layernorm": [size]}
            own |= {f"mlp.{part}_proj": [INNER_SIZE, size] for part in ("gate", "up")}
            own |= {"mlp.down_proj": [size, INNER_SIZE]} | ({"input_layernorm": [size]} if is_eagle3 or layer else {})
            weights |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        biased = [name for name in weights if name.endswith(("fc", "q_proj", "k_proj", "v_proj"))]
        biases = {f"{name}.bias": weights[name][:1] for name in biased if "bias" in self.extras}
        return {f"{name}.weight": shape for name, shape in weights.items()} | biases

    def write(self, folder, config=None, *, nested_in=None, renames=(), pickled=False):
        """`config` is added to the layer's settings, or put around them if they are `nested_in` a key."""
        layer = {
            "model_type": "llama",
            "hidden_size": self.size,
            "intermediate_size": INNER_SIZE,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "num_hidden_layers": self.layers,
            "rms_norm_eps": EPSILON,
            "rope_theta": ROPE_THETA,
            "vocab_size": TOY_VOCAB_SIZE,
        }
        whole = ({nested_in: layer} if nested_in else layer) | {"draft_vocab_size": self.draft_vocab_size}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(whole | (config or {})))
        tensors = self.tensors
        for old, new in renames:
            tensors = {new + name[len(old) :] if name.startswith(old) else name: t for name, t in tensors.items()}
        if pickled:
            torch.save(tensors, folder / "pytorch_model.bin")
        else:
            safetensors.torch.save_file(tensors, folder / "model.safetensors")
        return str(folder)

    @torch.inference_mode()
    def logits(self, model, token_ids, guesses):
        """For the token after `token_ids` and the head's own `guesses`. `model` is transformers' own."""
        last_inputs = []
        with model.model.norm.register_forward_pre_hook(lambda _, inputs: last_inputs.append(inputs[0])):
            states = model(torch.tensor([token_ids[:-1]]), output_hidden_states=True).hidden_states
        features = states[-1][0]
        if self.taps:
            joined = self._norm("input_norm", torch.cat([[*states[:-1], *last_inputs][t][0] for t in self.taps], dim=1))
            parts = [self._norm(f"fc_norm.{tap}", part) for tap, part in enumerate(joined.split(MODEL_SIZE, dim=1))]
            features = self._linear("fc", torch.cat(parts, dim=1))
        embedded = self.tensors.get("embed_tokens.weight", model.model.embed_tokens.weight)[token_ids[1:] + guesses]
        for _ in range(len(guesses) + 1):
            output = self._layers(embedded[: len(features)], features)[-1:]
            features = torch.cat((features, self._norm("norm", output) if self.norm_output else output))
        logits = linear(self._norm("norm", output), self.tensors.get("lm_head.weight", model.lm_head.weight))[0]
        if not self.draft_vocab_size:
            return logits
        return torch.full((TOY_VOCAB_SIZE,), -torch.inf).masked_scatter(self.tensors["t2d"], logits)

    def _layers(self, embedded, features):
        hidden = self._linear("fc", torch.cat((embedded, features), dim=1)) if self.taps is None else features
        for layer in (f"layers.{number}" for number in range(self.layers)):
            if f"{layer}.hidden_norm.weight" in self.tensors:
                normed = self._norm(f"{layer}.hidden_norm", hidden)
                rows = torch.cat((self._norm(f"{layer}.input_layernorm", embedded), normed), dim=1)
                hidden = normed if self.norm_before_residual else hidden
            else:
                rows = self._norm(f"{layer}.input_layernorm", hidden)
            hidden = hidden + self._attend(f"{layer}.self_attn", rows)
            rows = self._norm(f"{layer}.post_attention_layernorm", hidden)
            gate, up = (self._linear(f"{layer}.mlp.{part}_proj", rows) for part in ("gate", "up"))
            hidden = hidden + self._linear(f"{layer}.mlp.down_proj", silu(gate) * up)
        return hidden

    def _attend(self, name, rows):
        query, key, value = (self._linear(f"{name}.{p}_proj", rows).view(len(rows), -1, self.head_dim) for p in "qkv")
        positions = torch.arange(len(rows))
        rates = ROPE_THETA ** (-torch.arange(0, self.head_dim, 2) / self.head_dim) / self.rope_factor
        turns = torch.exp(1j * positions[:, None, None] * rates)
        query, key = (
            torch.view_as_real(torch.complex(*self._norm(f"{name}.{part}_norm", heads).chunk(2, -1)) * turns).flatten(2)
            for part, heads in (("q", query), ("k", key))
        )
        key, value = (heads.repeat_interleave(self.heads // self.kv_heads, dim=1) for heads in (key, value))
        back = positions[:, None] - positions
        scores = torch.einsum("qhd,khd->hqk", query, key) / self.head_dim**0.5
        weights = scores.masked_fill((back < 0) | (back >= (self.window or len(rows))), -torch.inf).softmax(dim=-1)
        return self._linear(f"{name}.o_proj", torch.einsum("hqk,khd->qhd", weights, value).flatten(1))

    def _linear(self, name, rows):
        return linear(rows, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, rows):
        """Does nothing if the head has no such norm."""
        weight = self.tensors.get(f"{name}.weight")
        return rows if weight is None else weight * rows / (rows.square().mean(dim=-1, keepdim=True) + EPSILON).sqrt()
