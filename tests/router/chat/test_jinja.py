"""The short way through a template, and transformers' own."""

import pytest
from jinja2.exceptions import SecurityError

from warmroute_router.chat.jinja import Renderer
from warmroute_router.chat.printing import JsonPrinter

SOURCE = (
    "{% for m in messages %}{{ loop.index }}{{ m.role }}{{ m.get('thinking', '') }}{{ m.content.upper() }}{% endfor %}"
    "{{ tools | tojson }}{{ documents }}{{ bos_token }}{{ add_generation_prompt }}"
)
NAMES = {"add_generation_prompt": True, "bos_token": "<s>"}


@pytest.fixture(params=["short", "transformers"])
def renderer(request):
    renderer = Renderer(JsonPrinter())
    assert renderer._compile is not None
    if request.param == "transformers":
        renderer._compile = None
    return renderer


@pytest.mark.parametrize(("extra", "shown"), [({}, ""), ({"reasoning_content": "hm"}, "hm")])
def test_both_ways_give_the_same_text(renderer, extra, shown):
    entries = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", **extra}]
    text = renderer.render(SOURCE, entries, [{"z": "é", "a": 1}], NAMES, continues=False)
    assert text == f'1userA2assistant{shown}B[{{"z": "é", "a": 1}}]None<s>True'


@pytest.mark.parametrize("unsafe", ["messages.pop()", "messages[0].clear()", "messages.__class__.__name__"])
def test_the_sandbox_refuses_every_time_and_goes_by_the_owner(renderer, unsafe):
    harmless = "{% set n = namespace(pop=1, clear=2) %}{{ n.pop }}{{ n.clear }}"
    for _ in range(2):
        with pytest.raises(SecurityError):
            renderer.render(f"{harmless}{{{{ {unsafe} }}}}", [{"role": "user"}], None, NAMES, continues=False)
