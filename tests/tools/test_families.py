"""Each family's published chat template, on a torch engine whose logits follow a script, one character at a time.

A grammar still has the last word over the script, so an enforced call passes only in the family's own format.
"""

import json
import random
from itertools import product
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
from tokenizers import AddedToken

from tests.faults.mutations import mutated
from tests.support.agent_calls import KINDS, Turn, clients_of
from tests.support.chat import CLOCK, published_template, write_chat_model
from tests.support.models import TOY_EOS, byte_tokenizer, write_checkpoint
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.apis.bodies import chat_of
from warmroute_router.intake.prompts import Intake
from warmroute_router.output.choices import parser_for
from warmroute_router.request import Request

PARAMETERS = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 9},
        "days": {"type": "integer", "enum": [1, 2], "default": 1},
        "exact": {"type": "boolean"},
        "unit": {"$ref": "#/$defs/unit"},
        "code": {"anyOf": [{"type": "string", "pattern": "^[A-Z]{2}$"}, {"type": "null"}]},
    },
    "required": ["port", "days", "exact"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["m", "ft"]}},
}
TIDE = {"type": "function", "function": {"name": "tide", "parameters": PARAMETERS}}
ARGUMENTS = {"port": "Brést 5", "days": 2, "exact": True}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
WHY, ANSWER = "Look it up.", "High at noon."
HERMES = f'<tool_call>\n{{"name": "tide", "arguments": {JSON}}}\n</tool_call>'
XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in ARGUMENTS.items())
XML = f"<tool_call>\n<function=tide>\n{XML}</function>\n</tool_call>"
QWEN_TOKENS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


class Family(NamedTuple):
    call: str
    thought: str = ""
    answer: str = ANSWER
    added: tuple = ()
    special: tuple = ()


FAMILIES = {
    "llama3_1": Family(f'{{"name": "tide", "parameters": {JSON}}}'),
    "llama3_2": Family(f'{{"name": "tide", "parameters": {JSON}}}'),
    "smollm2": Family(HERMES),
    "mistral": Family(HERMES),
    "mistral_v2": Family(HERMES),
    "mistral_v3": Family(HERMES),
    "mistral_list": Family(f'[TOOL_CALLS][{{"name": "tide", "arguments": {JSON}}}]', special=("[TOOL_CALLS]",)),
    "mistral_medium_3_5": Family(
        f"[TOOL_CALLS]tide[ARGS]{JSON}",
        f"[THINK]{WHY}[/THINK]",
        special=("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
    ),
    "gemma3": Family(HERMES),
    "qwen2_5": Family(HERMES, added=QWEN_TOKENS[2:]),
    "qwen3": Family(HERMES, f"<think>\n{WHY}\n</think>\n\n", added=QWEN_TOKENS),
    "qwen3_thinking_2507": Family(HERMES, f"{WHY}\n</think>\n\n", added=QWEN_TOKENS),
    "qwen3_coder": Family(XML, added=QWEN_TOKENS),
    "qwen3_5_think": Family(XML, f"{WHY}\n</think>\n\n", added=QWEN_TOKENS),
    "qwen3_5_nothink": Family(XML, added=QWEN_TOKENS),
    "qwen3_8": Family(XML, f"{WHY}\n</think>\n\n", added=QWEN_TOKENS),
    "gptoss": Family(
        f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}",
        f"<|channel|>analysis<|message|>{WHY}<|end|><|start|>assistant",
        f"<|channel|>final<|message|>{ANSWER}",
        special=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
    ),
}


def write_family(folder, name):
    """Mistral's older format has no published template at hand, so it gets a small one of ours."""
    family, own = FAMILIES[name], Path(__file__).parents[1] / "support" / "templates" / f"{name}.jinja"
    write_chat_model(folder, max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(own.read_text() if own.exists() else published_template(name))
    tokenizer = byte_tokenizer()
    markers = [*family.added, *family.special]
    tokenizer.add_tokens([AddedToken(word, special=word in family.special, normalized=False) for word in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder), tokenizer


class Script:
    def __init__(self, tokenizer):
        self.tokenizer, self.token_ids = tokenizer, []

    def say(self, text):
        self.token_ids = [*self.tokenizer.encode(text, add_special_tokens=False).ids, TOY_EOS]

    def direct(self, core):
        plan_pick = core.runner._picker.plan_pick

        def plan(sequences, *rest):
            pick = plan_pick(sequences, *rest)

            def pick_scripted(logits):
                for row, sequence in zip(logits, sequences, strict=True):
                    row[self.token_ids[sequence.output_tokens :][:1]] += 1000
                return pick(logits)

            return pick_scripted

        core.runner._picker.plan_pick = plan


@pytest.fixture(params=FAMILIES)
async def served(request, cluster, tmp_path):
    write_checkpoint(tmp_path, vocab_size=272, max_position_embeddings=8192, num_hidden_layers=1)
    cluster.model, tokenizer = write_family(tmp_path, request.param)
    script = Script(tokenizer)
    await cluster.start(1, simulated=False, device="cpu", cache_tokens=32768, adjust=script.direct)
    return FAMILIES[request.param], script


async def test_a_call_and_an_answer_come_in_their_fields_on_every_api(served, cluster):
    family, script = served
    why = WHY if family.thought else ""
    async with clients_of(cluster) as clients:
        for kind, streamed in product(KINDS, (False, True)):
            conversation = kind(clients[kind], [TIDE, CLOCK], streamed)
            script.say(family.thought + family.call)
            assert await conversation.ask(f"{kind.__name__}?", must_call=streamed) == Turn(
                why, "", [("tide", ARGUMENTS)]
            )
            prompt_tokens = conversation.reported_tokens()[0]
            script.say(family.thought + family.answer)
            assert await conversation.return_results("12:00") == Turn(why, ANSWER, [])
            assert conversation.cached_tokens >= prompt_tokens - 32


async def test_a_model_that_writes_at_random_is_held_to_valid_calls(served, cluster):
    family, script = served
    # A thought is free, and could go on for ever. So the script ends with the call's first token.
    script.say(family.thought + family.call)
    del script.token_ids[len(script.tokenizer.encode(family.thought).ids) + 1 :]
    client, chat = cluster.routers[0].client, {"messages": [{"role": "user", "content": "Hi"}], "tools": [TIDE]}
    chat |= {"tool_choice": "required", "parallel_tool_calls": False}
    for choice in (await client.generate(chat, n=8, seed=0, max_tokens=400)).choices:
        assert (choice.text, choice.finish_reason) == ("", "tool_calls")
        (call,) = choice.tool_calls
        jsonschema.validate(json.loads(call.arguments), PARAMETERS)

    strict = {**TIDE, "function": {**TIDE["function"], "strict": True}}
    for text, names in ((family.call, ["tide"]), (family.answer, [])):
        script.say(family.thought + text)
        (choice,) = (await client.generate({"messages": chat["messages"], "tools": [strict]})).choices
        assert ([call.name for call in choice.tool_calls], choice.text) == (names, "" if names else ANSWER)


def renderer(folder, name):
    intake = Intake(Checkpoint.open(write_family(folder, name)[0]), ())
    return lambda **fields: intake.tokenizer.decode_packed(intake.tokenize(Request([chat_of(fields)]))[0])


def random_chat(rng):
    """A valid chat of any shape, and the words that its prompt must hold."""
    messages, words = [], []

    def word():
        words.append(f"word{len(words)}x")
        return words[-1]

    for role in rng.choices(["system", "developer", "user", "user", "assistant", "caller"], k=rng.randint(1, 7)):
        if role != "caller":
            messages.append({"role": role, "content": word()})
            continue
        arguments = [rng.choice(['{"port": "%s"}', '{"port": "%s']) % word() for _ in range(rng.randint(1, 2))]
        calls = [
            {"id": f"call{len(words)}-{at}", "function": {"name": "tide", "arguments": text}}
            for at, text in enumerate(arguments)
        ]
        messages.append({"role": "assistant", "content": rng.choice([word, str])(), "tool_calls": calls})
        messages += [{"role": "assistant", "content": word()} for _ in range(rng.randint(0, 1))]
        messages += [
            {"role": "tool", "tool_call_id": c["id"], "content": word()} for c in rng.sample(calls, len(calls))
        ]
    if messages[-1]["role"] == "assistant":
        messages.append({"role": "user", "content": word()})
    return messages, words


@pytest.mark.parametrize("name", FAMILIES)
def test_no_valid_chat_is_refused_or_loses_a_part(name, tmp_path):
    render, rng = renderer(tmp_path, name), random.Random(0)
    for _ in range(150):
        messages, words = random_chat(rng)
        text = render(messages=messages, tools=rng.choice([[], [TIDE, CLOCK]]))
        assert [word for word in words if word not in text] == [], messages


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "gemma3"])
def test_a_later_instruction_leaves_the_prefix_as_it_was(name, tmp_path):
    render = renderer(tmp_path, name)
    first = [{"role": role, "content": role * 9} for role in ("system", "developer", "user")]
    later = [{"role": role, "content": "later"} for role in ("assistant", "system", "user")]
    prefix = render(messages=first, add_generation_prompt=False)
    assert render(messages=first + later).startswith(prefix)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gptoss", "mistral_medium_3_5"])
def test_a_damaged_schema_is_served_or_refused_by_name(name, tmp_path):
    intake, rng, refusals = Intake(Checkpoint.open(write_family(tmp_path, name)[0]), ()), random.Random(0), 0
    for _ in range(300):
        tool = {"type": "function", "function": {"name": "tide", "parameters": mutated(rng, PARAMETERS)}}
        chat = chat_of({"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": "required"})
        try:
            (prompt,) = intake.prepare(Request([chat]), [])
        except InvalidRequestError:
            refusals += 1
        else:
            assert (
                parser_for(prompt.output_format).push(FAMILIES[name].thought + FAMILIES[name].call, is_last=True).calls
            )
    assert 0 < refusals < 300


def step(number, remark=""):
    call = {"id": f"c{number}", "function": {"name": f"tool{number}", "arguments": "{}"}}
    turn = {"role": "assistant", "content": remark, "reasoning": f"thought{number}", "tool_calls": [call]}
    return [turn, {"role": "tool", "tool_call_id": call["id"], "content": f"result{number}"}]


def test_a_remark_beside_a_call_keeps_gpt_oss_reasoning_and_its_prefix(tmp_path):
    render, first = renderer(tmp_path, "gptoss"), [{"role": "user", "content": "Hi"}, *step(1)]
    text = render(messages=first + step(2, "Checking."))
    assert text.startswith(render(messages=first))
    assert text.index("thought1") < text.index("thought2") < text.index("Checking.")


@pytest.mark.parametrize("name", ["gptoss", "qwen3_5_think", "llama3_1", "gemma3"])
def test_each_result_stands_in_the_place_of_its_call(name, tmp_path):
    (one, first_result), (two, second_result) = step(1), step(2)
    text = renderer(tmp_path, name)(messages=[{"role": "user", "content": "Hi"}, one, two, second_result, first_result])
    assert text.index("result1") < text.index("result2")
    if name == "gptoss":
        assert 'functions.tool1 to=assistant<|channel|>commentary<|message|>"result1' in text


def test_no_effort_turns_thinking_off_where_the_template_has_other_efforts(tmp_path):
    text = renderer(tmp_path, "qwen3_8")(messages=[{"role": "user", "content": "Hi"}], reasoning_effort="none")
    assert text.endswith("</think>\n\n")
