"""A real checkpoint whose weights make it think, call one tool, and answer once any tool's result is in its prompt.

Each phrase is one token, and the embedding of a token names the phrase that follows it. One attention head looks for
the token that marks a result, and tips the choice after the thought.
"""

import json
from typing import NamedTuple

from tests.support.smol import SMOL

ANSWER = "The tide is high."
_CONSTANT, _IS_RESULT, _SAW_RESULT, _OTHER, _FIRST_PHRASE = range(5)
_WIDTH, _HEAD_DIMENSIONS = 64, 16


class Phrases(NamedTuple):
    """Each list is said token by token."""

    prompt_ends_with: str
    thought: list
    call: list
    answer: list
    result_marker: str
    special: list
    """The first one ends the answer."""


def qwen_phrases(tool, key, value):
    call = f"\n<function={tool}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n"
    thought = ["Ask the shell.\n", "</think>\n\n"]
    return Phrases(
        "<think>\n", thought, ["<tool_call>", call, "</tool_call>"], [ANSWER], "<tool_response>", ["<|im_end|>"]
    )


def harmony_phrases(tool, key, value):
    """A marker can follow only one token, so here whole headers are tokens."""
    thought = ["<|channel|>analysis<|message|>", "Ask the shell.", "<|end|><|start|>assistant "]
    call = [f"to=functions.{tool}<|channel|>commentary json<|message|>", json.dumps({key: value})]
    answer = ["<|channel|>final<|message|>", ANSWER]
    return Phrases("<|start|>assistant", thought, call, answer, "<|start|>functions.", ["<|return|>"])


def load_tokenizer():
    from warmroute_host.checkpoint import Checkpoint

    return Checkpoint.open(SMOL).load_tokenizer()


def write_scripted_model(folder, template, phrases):
    import transformers
    from tokenizers import AddedToken

    tokenizer, (end,) = load_tokenizer(), phrases.special
    said = [phrases.prompt_ends_with, *phrases.thought, *phrases.call, *phrases.answer]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*said, phrases.result_marker)])
    tokenizer.add_special_tokens([end])
    ids = {text: tokenizer.token_to_id(text) for text in (*said, phrases.result_marker, end)}
    config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=_WIDTH,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=_HEAD_DIMENSIONS,
        max_position_embeddings=65_536,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        eos_token_id=ids[end],
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name)
    embeddings, head, attention = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].self_attn
    embeddings[:, [_CONSTANT, _OTHER]] = 1
    features = {text: _FIRST_PHRASE + number for number, text in enumerate(said)} | {phrases.result_marker: _IS_RESULT}
    for text, feature in features.items():
        embeddings[ids[text], _OTHER], embeddings[ids[text], feature] = 0, 1

    slowest = _HEAD_DIMENSIONS // 2 - 1  # The rotary embedding all but leaves this dimension alone.
    attention.q_proj.weight[slowest, _CONSTANT] = attention.k_proj.weight[slowest, _IS_RESULT] = 2
    attention.v_proj.weight[0, _IS_RESULT] = 1
    attention.o_proj.weight[_SAW_RESULT, 0] = (2 / _WIDTH) ** 0.5
    opening = [phrases.prompt_ends_with, *phrases.thought]
    for row in ([*opening, *phrases.call, end], [*phrases.answer, end]):
        for text, following in zip(row, row[1:], strict=False):  # noqa: RUF007
            head[ids[following], features[text]] = 40
    head[ids[phrases.answer[0]], features[opening[-1]]] = 30
    head[ids[phrases.answer[0]], _SAW_RESULT] = 20

    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return str(folder)
