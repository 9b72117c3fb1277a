import json

import pytest
from transformers import AutoTokenizer

from tests.support.chat import CLOCK, WEATHER, write_chat_model
from tests.support.smol import SMOL
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.apis.bodies import chat_of
from warmroute_router.intake.prompts import Intake
from warmroute_router.request import Request

HELLO = [{"role": "user", "content": "Hello"}]
ARGUMENTS = {"zone": "l'été 서울", "alert": True}


def history(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What's it like?"},
        {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]},
        {"role": "tool", "content": "Rain", "tool_call_id": "c1"},
    ]


def ids_of(model, **fields):
    return list(unpack_ids(Intake(Checkpoint.open(model), ()).tokenize(Request([chat_of(fields)]))[0]))


def text_of(model, **fields):
    return Checkpoint.open(model).load_tokenizer().decode(ids_of(model, **fields), skip_special_tokens=False)


@pytest.mark.parametrize("template", ["hermes", "llama"])
def test_tools_and_past_calls_give_the_templates_own_ids_with_one_bos(tmp_path, template):
    model, _ = write_chat_model(tmp_path, template, "added")
    kwargs = {"enable_thinking": False}
    ours = ids_of(model, messages=history(json.dumps(ARGUMENTS)), tools=[WEATHER, CLOCK], chat_template_kwargs=kwargs)
    theirs = AutoTokenizer.from_pretrained(model).apply_chat_template(
        history(ARGUMENTS), tools=[WEATHER, CLOCK], add_generation_prompt=True, **kwargs
    )
    assert ours == theirs["input_ids"]
    assert ours.count(0) == 1


@pytest.mark.parametrize("ending", [{"add_generation_prompt": True}, {"continue_final_message": True}])
def test_the_real_models_template(ending):
    messages = [*HELLO, {"role": "assistant", "content": "안녕, it's"}]
    theirs = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(messages, **ending)
    assert ids_of(SMOL, messages=messages, **ending) == theirs["input_ids"]


def test_a_template_without_tools_gets_them_spelt_out():
    text = text_of(SMOL, messages=history(json.dumps(ARGUMENTS)), tools=[CLOCK])
    assert f"Be brief.\n\nYou can call these functions:\n{json.dumps(CLOCK)}" in text
    assert '<tool_call>\n{"name": "weather", "arguments": {"zone": "l\'été 서울", "alert": true}}\n</tool_call>' in text
    assert "user\n<tool_response>\nRain\n</tool_response>" in text


def test_parts_the_developer_role_and_no_reasoning_effort(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    text = text_of(
        write_chat_model(tmp_path)[0], messages=[{"role": "developer", "content": parts}], reasoning_effort="none"
    )
    assert text == "<s>[system]a\nb</s>[assistant]<think></think>"


def test_a_named_template_for_tools_is_used_only_with_tools(tmp_path):
    model, _ = write_chat_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    templates = [
        {"name": "default", "template": "plain{{ eos_token }}"},
        {"name": "tool_use", "template": "{{ tools | length }}"},
    ]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": templates, "eos_token": {"content": "!"}})
    )
    assert (text_of(model, messages=HELLO), text_of(model, messages=HELLO, tools=[CLOCK])) == ("plain!", "1")


def test_past_calls_are_spelt_out_if_the_template_would_drop_them(tmp_path):
    model, _ = write_chat_model(tmp_path)
    source = "{% for m in messages %}{{ m.tool_calls | tojson if m.content is none else m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(source)
    assert '<tool_call>\n{"name": "weather"' in text_of(model, messages=history("{}"))


def test_call_ids_are_fitted_to_a_template_that_wants_nine_characters(tmp_path):
    model, _ = write_chat_model(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{% for c in m.tool_calls %}{{ raise_exception('id') if c.id|length != 9 }}"
        "{{ c.function.name }} {{ c.id }} {% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    assert text_of(model, messages=history("{}")) == "weather 0000000c1 0000000c1"


def test_a_model_without_a_template_says_so(toy_model):
    with pytest.raises(InvalidRequestError, match="no chat template"):
        ids_of(toy_model, messages=HELLO)
