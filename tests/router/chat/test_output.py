import random
import re

import pytest

from warmroute_router.chat.output import OutputParser
from warmroute_router.dialects import CallFormat, Dialect
from warmroute_router.output.choices import parser_for
from warmroute_router.request import OutputFormat, Thinking

TOOLS = {"f": {}, "g": {}}
F, G = (
    '<tool_call>\n{"name": "f", "arguments": {"z": "한", "a": 1}}\n</tool_call>',
    '<tool_call>{"name":"g"}</tool_call>',
)
F_CALL, G_CALL = ("f", '{"z": "한", "a": 1}'), ("g", "{}")
NEVER, MAYBE, OPENED = Thinking.NEVER, Thinking.MAYBE, Thinking.OPENED

CASES = [
    (NEVER, (), f" <think>a</think> {F} \n", ("", f" <think>a</think> {F} \n", [])),
    (MAYBE, TOOLS, "  a < b <tool \n", ("", "  a < b <tool \n", [])),
    (MAYBE, (), "\n<think>\nwhy </thin not\n</think>\n\nso <think>", ("why </thin not", "so <think>", [])),
    (MAYBE, (), " <thin", ("", " <thin", [])),
    (OPENED, TOOLS, f"try {G}</think>{F}", (f"try {G}", "", [F_CALL])),
    (OPENED, (), "cut short </th", ("cut short </th", "", [])),
    (NEVER, TOOLS, f"Let me look.\n{F}\n{G}\nDone", ("", "Let me look.Done", [F_CALL, G_CALL])),
    (NEVER, TOOLS, F.removesuffix("</tool_call>"), ("", "", [F_CALL])),
    (NEVER, TOOLS, F.replace("한", "</tool_call>"), ("", "", [("f", '{"z": "</tool_call>", "a": 1}')])),
    (NEVER, TOOLS, 'a <tool_call>{"name": "f", "argu', ("", 'a <tool_call>{"name": "f", "argu', [])),
    (NEVER, TOOLS, "<tool_call>[1]</tool_call>", ("", "<tool_call>[1]</tool_call>", [])),
    (NEVER, TOOLS, F.replace("1", "1e999"), ("", "", [("f", '{"z": "한", "a": 1e999}')])),
    (NEVER, TOOLS, F.replace("한", "a\nb"), ("", "", [("f", '{"z": "a\\nb", "a": 1}')])),
    (NEVER, TOOLS, F.replace("1", "NaN"), ("", F.replace("1", "NaN"), [])),
    (NEVER, TOOLS, F.replace("한", "\\ud800"), ("", "", [("f", '{"z": "\\ud800", "a": 1}')])),
    (NEVER, TOOLS, '<tool_call>{"name": "g", "arguments": "{}"}</tool_call>', ("", "", [G_CALL])),
    (NEVER, TOOLS, '{"name": "f", "parameters": {"z": "한", "a": 1}}', ("", "", [F_CALL])),
    (MAYBE, TOOLS, '<|python_tag|>{ "type": "function", "name": "g"}; {"name": "g"}\n', ("", "", [G_CALL] * 2)),
    (NEVER, TOOLS, '{"name": "Ada", "age": 3}', ("", '{"name": "Ada", "age": 3}', [])),
    (NEVER, TOOLS, '{"name": "g"} is a call', ("", '{"name": "g"} is a call', [])),
    (NEVER, (), '{"name": "g"}', ("", '{"name": "g"}', [])),
]


HERMES, XML, HARMONY = (Dialect(kind) for kind in (CallFormat.HERMES, CallFormat.XML, CallFormat.HARMONY))
MISTRAL = Dialect(CallFormat.MISTRAL, "[THINK]", "[/THINK]")
TYPES = {
    "text": {"type": "string"},
    "count": {"$ref": "#/$defs/count"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "size": {"enum": ["1", "2"]},
}
TYPED_TOOLS = {"f": {"properties": TYPES, "$defs": {"count": {"type": "integer"}}}, "g": {}}
THOUGHT, NEXT = "<|channel|>analysis<|message|>why <|e<|end|>", "<|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


DIALECT_CASES = [
    (XML, f"a\n\n{xml(text=5, count=5)}\n{xml()}", ("", "a", [("f", '{"text": "5", "count": 5}'), ("f", "{}")])),
    (XML, xml(flag=True, maybe=None, size=1), ("", "", [("f", '{"flag": true, "maybe": null, "size": "1"}')])),
    (XML, xml(other=[1], word="a", count="x"), ("", "", [("f", '{"other": [1], "word": "a", "count": "x"}')])),
    (XML, xml(text="  한\n"), ("", "", [("f", '{"text": "  한\\n"}')])),
    (XML, xml(text="</parameter> </tool_call>"), ("", "", [("f", '{"text": "</parameter> </tool_call>"}')])),
    (XML, (UNCLOSED := xml(text="a", count=2).replace("</parameter>\n", "", 1)), ("", UNCLOSED, [])),
    (XML, (TWO := (xml(text="a") * 2).replace("</tool_call><tool_call>\n", "")), ("", TWO, [])),
    (XML, f"<tool_call>{{</tool_call>{xml()}", ("", "<tool_call>{</tool_call>", [("f", "{}")])),
    (HARMONY, f"{THOUGHT}{NEXT}<|channel|>final It is 4.", ("why <|e", "It is 4.", [])),
    (HARMONY, "<|channel|>analysis to=python<|message|>print(1)<|call|>", ("print(1)", "", [])),
    (XML, xml(text="a")[:-30], ("", xml(text="a")[:-30], [])),
    (
        MISTRAL,
        '[THINK]why[/THINK]so[TOOL_CALLS]f[ARGS]{"z": "한", "a": 1}[TOOL_CALLS]g[ARGS]{}',
        ("why", "so", [F_CALL, G_CALL]),
    ),
    (
        MISTRAL,
        '[TOOL_CALLS] [{"name": "f", "arguments": {"z": "한", "a": 1}}, {"name": "g"}]',
        ("", "", [F_CALL, G_CALL]),
    ),
    (MISTRAL, "[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}", ("", "", [G_CALL])),
    (MISTRAL, '[TOOL_CALLS]f[ARGS]{"z', ("", '[TOOL_CALLS]f[ARGS]{"z', [])),
    (HARMONY, f"{THOUGHT}{NEXT}{FINAL} so <think>\n", ("why <|e", " so <think>\n", [])),
    (HARMONY, f"{THOUGHT}{NEXT} to=functions.g<|channel|>commentary json<|message|>{{}}", ("why <|e", "", [G_CALL])),
    (HARMONY, "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>", ("", "", [G_CALL])),
    (HARMONY, f"<|channel|>commentary<|message|>a<|end|>{NEXT}{FINAL}b<|return|>", ("", "a\nb", [])),
    (HARMONY, '<|channel|>commentary to=functions.f<|message|>{"z', ("", '{"z', [])),
    (HARMONY, '<|channel|>commentary to=functions.g<|message|>{}, "name": "f"', ("", '{}, "name": "f"', [])),
    (HARMONY, f"{THOUGHT}{NEXT}<|chan", ("why <|e", "", [])),
    (HARMONY, "no header at all", ("", "no header at all", [])),
]


def parse(thinking, tools, pieces, dialect=HERMES):
    parser = parser_for(OutputFormat(thinking, dict(tools), dialect=dialect))
    results = [parser.push(piece, is_last=number == len(pieces) - 1) for number, piece in enumerate(pieces)]
    calls = [tuple(call) for result in results for call in result.calls]
    return "".join(r.reasoning for r in results), "".join(r.content for r in results), calls


@pytest.mark.parametrize(("thinking", "tools", "text", "expected"), CASES)
def test_whole_and_character_by_character(thinking, tools, text, expected):
    assert parse(thinking, tools, [text]) == expected
    assert parse(thinking, tools, [*text, ""]) == expected


@pytest.mark.parametrize(("dialect", "text", "expected"), DIALECT_CASES)
def test_other_dialects_whole_and_character_by_character(dialect, text, expected):
    assert parse(MAYBE, TYPED_TOOLS, [text], dialect) == expected
    assert parse(MAYBE, TYPED_TOOLS, [*text, ""], dialect) == expected


@pytest.mark.parametrize("dialect", [XML, MISTRAL, HARMONY], ids=lambda dialect: dialect.calls.name)
def test_no_cut_changes_the_result_in_other_dialects(dialect):
    rng = random.Random(0)
    texts = [text for own, text, _ in DIALECT_CASES if own is dialect]
    parts = texts + [part for text in texts for part in re.split(r"(<[^<>]*>|\[/?[A-Z_]+\])", text)]
    for _ in range(2000):
        text, thinking = "".join(rng.choices(parts, k=rng.randint(1, 7))), rng.choice([NEVER, MAYBE])
        assert parse(thinking, TYPED_TOOLS, [*text, ""], dialect) == parse(thinking, TYPED_TOOLS, [text], dialect), text


def test_no_cut_changes_the_result():
    rng = random.Random(0)
    parts = [F, G, "<think>", "</think>", "<tool_call>", "</tool_call>", " ", "\n", "a", "<", '{"name": "g"}', ";"]
    for _ in range(3000):
        text, thinking = "".join(rng.choices(parts, k=rng.randint(1, 7))), rng.choice(list(Thinking))
        cuts = sorted(rng.choices(range(len(text) + 1), k=4))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        assert parse(thinking, TOOLS, pieces) == parse(thinking, TOOLS, [text])


def test_bare_json_is_content_where_a_grammar_binds_only_marked_calls():
    parsed = OutputParser(OutputFormat(NEVER, TOOLS, reads_bare_calls=False)).push('{"name": "g"}', is_last=True)
    assert (parsed.content, parsed.calls) == ('{"name": "g"}', [])


def test_plain_content_and_other_json_are_not_held_back():
    for text in ("Hello", '{"answer": 4'):
        assert OutputParser(OutputFormat(MAYBE, TOOLS)).push(text, is_last=False).content == text
