import pytest
from llguidance import LLMatcher, LLTokenizer

from tests.support.models import TOY_EOS, byte_tokenizer
from warmroute_router.chat.grammar import write_grammar
from warmroute_router.chat.tools import Tool, ToolRules
from warmroute_router.dialects import CallFormat, Dialect
from warmroute_router.request import Thinking

TOKENIZER = byte_tokenizer()


def allows(schema, value):
    root = {"type": "object", "properties": {"a": schema, "b": {"type": "integer"}}, "required": ["a"]}
    rules = ToolRules((Tool("f", root, "tools", root),), must_call=True)
    grammar = write_grammar(None, rules, Thinking.NEVER, Dialect(CallFormat.XML), {})
    matcher = LLMatcher(LLTokenizer(TOKENIZER.to_str(), eos_token=TOY_EOS), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    text = f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
    return matcher.consume_tokens(TOKENIZER.encode(text).ids) and matcher.is_accepting()


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string"}, 'a\n "b" <c>', "a\n<parameter=b>\n1"),
        ({"type": "string", "anyOf": [{"const": "x"}, {"const": "y"}]}, "y", "z"),
        ({"allOf": [{"type": "string"}, {"enum": ["x"]}]}, "x", "z"),
        ({"type": "string", "pattern": "^a/+\\$", "maxLength": 5}, "a//$b", "a//$bc"),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"a": []}]', "[[]]"),
        ({"$ref": "#/properties/b"}, "7", "x"),
        ({"type": ["string", "integer"], "minimum": 5}, "7", "1"),
        ({"type": "boolean"}, "True", "1"),
        ({}, "anything", "a</parameter>b"),
    ],
    ids=str,
)
def test_a_value_is_held_to_its_schema(schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)
