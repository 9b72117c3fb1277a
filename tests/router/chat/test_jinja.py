"""The short way through a template, and transformers' own."""

from itertools import product

import pytest
from jinja2.exceptions import SecurityError

from warmroute_router.chat.jinja import Renderer
from warmroute_router.chat.printing import JsonPrinter
from warmroute_router.repeats import Repeated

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


@pytest.mark.parametrize(
    "unsafe", ["messages.pop()", "messages[0].clear()", "messages.__class__.__name__", "tools[0].clear()"]
)
def test_the_sandbox_refuses_every_time_and_goes_by_the_owner(renderer, unsafe):
    harmless = "{% set n = namespace(pop=1, clear=2) %}{{ n.pop }}{{ n.clear }}"
    for _ in range(2):
        with pytest.raises(SecurityError):
            renderer.render(f"{harmless}{{{{ {unsafe} }}}}", [{"role": "user"}], [Repeated()], NAMES, continues=False)


LISTINGS = [
    "{% for t in tools %}{{ t.name }}{{ t.items is callable }}{{ t.first }}{{ t._mark }}{{ loop.last }}{% endfor %}",
    "{% for t in tools %}{{ t | tojson }}{{ t | tojson(indent=flag | int) }}{{ 'é\"\\n\\x01' | tojson }}{% endfor %}",
    "{% for t in tools %}{{ messages | length }}{% endfor %}",
    "{% set role = messages[-1].role %}{% for t in tools %}{{ role }}{% endfor %}",
    "{% macro inner() %}{{ flag }}{% endmacro %}{% macro outer() %}{{ inner() }}{% endmacro %}"
    "{% for t in tools %}{{ outer() }}{% endfor %}",
    "{% macro show() %}{{ flag }}{% endmacro %}"
    "{% macro list(flag) %}{% for t in tools %}{{ flag }}{{ show() }}{% endfor %}{% endmacro %}{{ list('x') }}",
    "{% set n = namespace(count=0) %}{% for t in tools %}{% set n.count = 1 %}{% endfor %}{{ n.count }}",
    "{% for m in messages %}{% for t in tools %}{{ m.role }}{% break %}{% endfor %}{% endfor %}",
    "{% set text %}{% for t in tools %}{{ t.name }}{% endfor %}{% endset %}{{ text | upper }}",
    "{% for t in tools %}a{% endfor %}{% for t in tools %}b{% endfor %}",
]


@pytest.mark.parametrize("source", LISTINGS)
def test_a_listing_of_tools_follows_all_that_it_reads(source):
    short, plain = Renderer(JsonPrinter()), Renderer(JsonPrinter())
    plain._compile = None
    tools = [Repeated(name="a", first=1, items=2), Repeated(name="b")]
    for count, flag, roles in product((1, 2), (False, True), (["user"], ["user", "tool"])):
        given = source, [{"role": role} for role in roles], tools[:count], {"flag": flag}
        assert short.render(*given, continues=False) == plain.render(*given, continues=False)


@pytest.mark.parametrize("varying", ["strftime_now('%f')", "range(10000) | random"])
def test_a_listing_that_varies_by_itself_is_not_remembered(renderer, varying):
    source, tools = f"{{% for t in tools %}}{{{{ {varying} }}}}{{% endfor %}}", [Repeated()]
    assert len({renderer.render(source, [], tools, {}, continues=False) for _ in range(5)}) > 1


def test_tools_are_listed_again_only_if_they_are_other_objects():
    printer, printed = JsonPrinter(), []
    printer.to_json = lambda tool: printed.append(tool) or ""
    renderer, own, equal = Renderer(printer), Repeated(name="a"), Repeated(name="a")
    for tool in (own, own, equal):
        renderer.render("{% for t in tools %}{{ t | tojson }}{% endfor %}", [], [tool], {}, continues=False)
    assert list(map(id, printed)) == [id(own), id(equal)]
