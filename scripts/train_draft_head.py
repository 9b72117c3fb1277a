"""Trains a small EAGLE or EAGLE-3 head for a small model, from a fixed seed, in seconds.

    python scripts/train_draft_head.py MODEL FOLDER [--kind eagle] [--steps 150]

The head learns the model's own greedy answers. It is for tests and benchmarks, which need drafts that are right
some of the time; a head for a real model takes real text and hours. Given a few prompts, `train_head` learns their
answers by heart in 30 steps. What it learns from random prompts carries over only if the model is easy to predict.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, silu

KINDS = ("eagle3", "eagle")
_HEADS, _KV_HEADS, _ROPE_THETA, _EPSILON = 4, 2, 10_000.0, 1e-6
_RANDOM_PROMPTS, _RANDOM_PROMPT_TOKENS = 128, 16
_BATCH_ANSWERS = 8
_GUESSES = 3
_STEPS = 150
_LEARNING_RATE = 1e-2
_UNSCORED = -100
"""The label that `cross_entropy` ignores."""


class Lessons(NamedTuple):
    """Each is [sequence, position, ...], padded at the end."""

    token_ids: Tensor
    features: Tensor
    answers: Tensor
    """The tokens that the model chose. The others are `_UNSCORED`."""


class Layer(nn.Module):
    def __init__(self, size: int, is_eagle3: bool) -> None:
        super().__init__()
        inputs, keys = 2 * size if is_eagle3 else size, size // _HEADS * _KV_HEADS
        self.self_attn = _linears(
            q_proj=(inputs, size), k_proj=(inputs, keys), v_proj=(inputs, keys), o_proj=(size, size)
        )
        self.mlp = _linears(gate_proj=(size, 2 * size), up_proj=(size, 2 * size), down_proj=(2 * size, size))
        self.post_attention_layernorm = nn.RMSNorm(size, _EPSILON)
        if is_eagle3:
            self.input_layernorm, self.hidden_norm = nn.RMSNorm(size, _EPSILON), nn.RMSNorm(size, _EPSILON)

    def forward(self, hidden: Tensor, rows: Tensor, passes: list[tuple[Tensor, Tensor]]) -> Tensor:
        """Pass n makes the guess n further on from each position i. Its keys and values join `passes`.

        It sees the first pass up to i, and its own position in the later ones. `hidden` and the result have only
        the last positions, which lead to answers; in the first pass, `rows` also has those before them.
        """
        length, guesses = (passes[0][0].shape[2] if passes else rows.shape[1]), hidden.shape[1]
        end = length + len(passes)
        query, key, value = (
            self.self_attn[f"{part}_proj"](rows).unflatten(2, (-1, hidden.shape[2] // _HEADS)).transpose(1, 2)
            for part in "qkv"
        )
        query, key = _rotate(query[:, :, -guesses:], end) * query.shape[-1] ** -0.5, _rotate(key, end)
        passes.append((key.repeat_interleave(_HEADS // _KV_HEADS, 1), value.repeat_interleave(_HEADS // _KV_HEADS, 1)))
        (keys, values), *later = passes
        scores = [query @ keys.mT + torch.full((guesses, length), -torch.inf).triu(length - guesses + 1)]
        scores += [(query * own_key).sum(dim=-1, keepdim=True) for own_key, _ in later]
        weights, *own_weights = torch.cat(scores, dim=-1).softmax(dim=-1).split([length] + [1] * len(later), dim=-1)
        attended = weights @ values + sum(w * own for w, (_, own) in zip(own_weights, later, strict=True))
        hidden = hidden + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(hidden)
        update: Tensor = self.mlp["down_proj"](silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))
        return hidden + update


class Eagle(nn.Module):
    def __init__(self, size: int, lm_head: Tensor) -> None:
        super().__init__()
        self.fc = nn.Linear(2 * size, size)
        self.layers = nn.ModuleList([Layer(size, is_eagle3=False)])
        self._lm_head = lm_head.data  # Not a parameter: the head shares it with its model.

    def forward(self, features: Tensor, embedded: list[Tensor]) -> list[Tensor]:
        """The logits of each pass, given the embeddings of its tokens."""
        passes: list[tuple[Tensor, Tensor]] = []
        logits = []
        for tokens in embedded:
            joined = self.fc(torch.cat((tokens, features), dim=-1))
            features = self.layers[0](joined[:, -embedded[-1].shape[1] :], joined, passes)
            logits.append(linear(features, self._lm_head))
        return logits


class Eagle3(nn.Module):
    def __init__(self, size: int, lm_head: Tensor, feature_size: int) -> None:
        super().__init__()
        self.fc = nn.Linear(feature_size, size, bias=False)
        self.midlayer = Layer(size, is_eagle3=True)
        self.norm = nn.RMSNorm(size, _EPSILON)
        self.lm_head = nn.Linear(size, len(lm_head), bias=False)
        self.lm_head.weight.data = lm_head / lm_head.norm(dim=1).mean()

    def forward(self, features: Tensor, embedded: list[Tensor]) -> list[Tensor]:
        passes: list[tuple[Tensor, Tensor]] = []
        features, layer, logits = self.fc(features), self.midlayer, []
        for tokens in embedded:
            rows = torch.cat((layer.input_layernorm(tokens), layer.hidden_norm(features)), dim=-1)
            features = layer(features[:, -embedded[-1].shape[1] :], rows, passes)
            logits.append(self.lm_head(self.norm(features)))
        return logits


def train_head(
    model: str,
    folder: Path,
    *,
    kind: str = "eagle3",
    prompts: Sequence[Sequence[int]] = (),
    answer_tokens: int = 32,
    steps: int = _STEPS,
    seed: int = 0,
) -> str:
    """Write a head for `model` to `folder`, and return that. Without `prompts` it learns from random ones."""
    target: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    embeddings, lm_head = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    (vocab_size, size), layers = embeddings.shape, target.config.get_text_config().num_hidden_layers
    taps = sorted({0, layers // 2, layers - 1}) if kind == "eagle3" else []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        prompts = prompts or torch.randint(vocab_size, (_RANDOM_PROMPTS, _RANDOM_PROMPT_TOKENS)).tolist()
        lessons = _record(target, prompts, answer_tokens, taps)
        # EAGLE-3 predicts only the tokens that it has seen in answers.
        known = lessons.answers[lessons.answers != _UNSCORED].unique() if taps else torch.arange(vocab_size)
        head = Eagle3(size, lm_head[known], lessons.features.shape[2]) if taps else Eagle(size, lm_head)
        _fit(head, lessons, embeddings, known, steps)

    tensors = head.state_dict()
    config = {
        "architectures": ["LlamaForCausalLMEagle3" if taps else "LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": size,
        "intermediate_size": 2 * size,
        "num_hidden_layers": 1,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "rms_norm_eps": _EPSILON,
        "rope_theta": _ROPE_THETA,
        "vocab_size": vocab_size,
    }
    if taps:
        config |= {"draft_vocab_size": len(known), "eagle_aux_hidden_state_layer_ids": taps}
        tensors |= {"d2t": known - torch.arange(len(known)), "t2d": torch.isin(torch.arange(vocab_size), known)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return str(folder)


def _record(target: Any, prompts: Sequence[Sequence[int]], answer_tokens: int, taps: list[int]) -> Lessons:
    target.generation_config.eos_token_id = None
    rows = []
    for length in sorted({len(prompt) for prompt in prompts}):  # Prompts of one length need no padding.
        batch = torch.tensor([prompt for prompt in prompts if len(prompt) == length])
        token_ids = target.generate(
            batch, attention_mask=torch.ones_like(batch), max_new_tokens=answer_tokens, do_sample=False
        )
        hidden = target(token_ids, output_hidden_states=True, logits_to_keep=1).hidden_states
        features = torch.cat([hidden[tap] for tap in taps or [-1]], dim=-1)
        rows += zip(token_ids, features, token_ids.index_fill(1, torch.arange(length), _UNSCORED), strict=True)
    columns = zip(zip(*rows, strict=True), (0, 0, _UNSCORED), strict=True)
    return Lessons(*(nn.utils.rnn.pad_sequence(list(column), True, padding) for column, padding in columns))


def _fit(head: nn.Module, lessons: Lessons, embeddings: Tensor, known: Tensor, steps: int) -> None:
    labels = torch.where(lessons.answers == _UNSCORED, _UNSCORED, torch.searchsorted(known, lessons.answers))
    start = max(0, int((labels != _UNSCORED).any(dim=0).nonzero()[0]) - 2)
    end = labels.shape[1] - _GUESSES - 1
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        batch = torch.randperm(len(labels))[:_BATCH_ANSWERS]
        embedded = [
            embeddings[lessons.token_ids[batch, (start + n if n else 0) + 1 : end + n + 1]] for n in range(_GUESSES)
        ]
        losses = [
            cross_entropy(logits.flatten(0, 1), labels[batch, start + n + 2 : end + n + 2].flatten())
            for n, logits in enumerate(head(lessons.features[batch, :end], embedded))
        ]
        optimizer.zero_grad()
        torch.stack(losses).mean().backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def _rotate(heads: Tensor, end: int) -> Tensor:
    length, dimensions = heads.shape[-2:]
    rates = _ROPE_THETA ** (-torch.arange(0, dimensions, 2) / dimensions)
    angles = torch.arange(end - length, end)[:, None] * rates
    low, high = heads.chunk(2, dim=-1)
    return torch.cat((low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()), dim=-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("folder", type=Path, help="where to write the head")
    parser.add_argument("--kind", choices=KINDS, default=KINDS[0])
    parser.add_argument("--steps", type=int, default=_STEPS)
    parser.add_argument("--seed", type=int, default=0)
    print(train_head(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
