"""When the router trusts its own rendering, when it corrects it, and when it has to ask."""

import json
from types import SimpleNamespace

import pytest

from tests.support.agent_turns import MEMBER
from tests.support.chat import CLOCK, WEATHER, write_chat_model
from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import RenderingMarks
from warmroute_proto.token_ids import count_ids, pack_ids
from warmroute_router.apis.forwarded import CHAT
from warmroute_router.apis.skimming import skim_object
from warmroute_router.intake.forwarded import ForwardedRequest, prepare_forwarded
from warmroute_router.intake.prompts import Intake
from warmroute_router.intake.rendering import ServerIds
from warmroute_router.tenants import Tenant

OTHER = pack_ids([7, 8, 9])
OTHER_KIND = SimpleNamespace(**{**vars(MEMBER), "way_of_rendering": "other"})


def user(content="Hello"):
    return {"role": "user", "content": content}


def talk(turns, opening="Hello", **answer):
    later = [({"role": "assistant", "content": f"Answer {n}", **answer}, user(f"Then {n}")) for n in range(turns)]
    return [user(opening), *(message for pair in later for message in pair)]


@pytest.fixture
def render(tmp_path):
    intake = Intake(Checkpoint.open(write_chat_model(tmp_path, max_position_embeddings=2**16)[0]), ())

    def render(messages, tenant="ann", members=(MEMBER,), **fields):
        body = json.dumps({"messages": messages, **fields}).encode()
        request = ForwardedRequest(CHAT, "", (), body, skim_object(body), "", Tenant(tenant, ""))
        return prepare_forwarded(request, intake, members).rendering

    return render


def answer(rendering, change=lambda own: own, *, is_sure=True):
    assert rendering.needs_asking
    rendering.take(ServerIds(change(rendering.token_ids), is_sure))
    return rendering


def test_one_agreement_settles_all_requests_that_are_built_alike(render):
    answer(render(talk(3), tools=[WEATHER]))
    assert render(talk(9, "Good morning" * 500), tools=[WEATHER], temperature=0.5, stream=True, user="u").is_exact


PARTS = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]


@pytest.mark.parametrize(
    "change",
    [
        {"tenant": "bob"},
        {"cache_salt": "s"},
        {"members": (OTHER_KIND,)},
        {"members": (MEMBER, OTHER_KIND)},
        {"tools": [CLOCK]},
        {"tools": [{**WEATHER, "defer_loading": True}]},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"a_field_of_tomorrow": 1},
        {"messages": talk(3, PARTS)},
        {"messages": talk(3, " Hello")},
        {"messages": talk(3, "Héllo")},
        {"messages": talk(3, "")},
        {"messages": talk(3, reasoning="Hm")},
        {"messages": talk(3, content="<think>Hm</think>Yes")},
        {"messages": talk(3)[:-1]},
        {"messages": [*talk(3), user()]},
        {"messages": [{"role": "system", "content": "Be brief"}, *talk(3)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_any_other_request_is_asked_about_and_its_answer_leaves_the_first_alone(render, change):
    first = {"messages": talk(3), "tools": [WEATHER]}
    answer(render(**first))
    answer(render(**first | change), lambda own: own + OTHER)
    assert render(**first | change).needs_asking
    assert render(**first).is_exact


def test_a_part_that_the_template_hid_is_asked_about_where_it_may_show(render):
    """Many templates print reasoning only in the turn that is under way."""
    call = {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "c", "function": {"name": "f"}}]}
    plain_call = {"role": "assistant", "tool_calls": call["tool_calls"]}
    result = {"role": "tool", "tool_call_id": "c", "content": "Done"}
    answer(render([user(), call, result, plain_call, result, user(), plain_call, result]))
    assert render([user(), call, result, plain_call, result]).needs_asking


def test_the_servers_opening_is_remembered_for_that_opening_only(render):
    def reword(own):
        return OTHER + own[8:]

    answer(render(talk(3)), reword)
    later = render(talk(8))
    assert later.is_exact
    assert later.token_ids == reword(render(talk(8), "bob").token_ids)
    assert render(talk(8, "Hello again")).needs_asking


def test_a_difference_behind_the_opening_is_asked_about_every_time(render):
    opening_bytes = len(render(talk(0)).token_ids)
    for _ in range(2):
        answer(render(talk(3)), lambda own: own[:opening_bytes] + OTHER + own[opening_bytes:])


def test_a_shape_that_has_differed_once_is_not_trusted_for_agreeing_later(render):
    answer(render(talk(3)), lambda own: own + OTHER)
    assert answer(render(talk(3))).is_exact
    assert render(talk(3)).needs_asking


def test_a_request_that_is_cut_to_a_length_is_always_asked_about(render):
    for _ in range(2):
        assert answer(render(talk(3), truncate_prompt_tokens=2000)).is_exact


def test_servers_that_cut_text_in_their_own_way_are_always_asked(render):
    unlike = SimpleNamespace(**{**vars(MEMBER), "rendering": RenderingMarks(shares_tokenizer=False)})
    for _ in range(2):
        assert answer(render(talk(3), members=(unlike,))).is_exact


def test_a_request_with_an_image_is_never_exact(render):
    rendering = render(talk(3, [{"type": "image_url", "image_url": {"url": "data:,"}}]))
    assert (rendering.needs_asking, rendering.is_exact) == (False, False)


@pytest.mark.parametrize(
    ("extra_tokens", "were_stored", "members", "is_trusted"),
    [
        (0, True, (MEMBER,), True),
        (1, True, (MEMBER,), False),
        (0, False, (MEMBER,), False),
        (0, None, (MEMBER,), False),
        (0, True, (MEMBER, OTHER_KIND), False),
    ],
)
def test_a_guess_is_trusted_once_count_and_events_bear_it_out(render, extra_tokens, were_stored, members, is_trusted):
    guess = render(talk(3), members=members)
    guess.trial.judge(count_ids(guess.token_ids) + extra_tokens, were_stored)
    assert render(talk(3), members=members).is_exact == is_trusted


def test_an_unsure_answer_counts_once_it_has_been_borne_out(render):
    first = answer(render(talk(3)), lambda own: own + OTHER, is_sure=False)
    assert not first.is_exact
    first.trial.judge(count_ids(first.token_ids), True)
    assert answer(render(talk(3)), lambda own: own + OTHER, is_sure=False).is_exact


def test_missing_events_call_for_a_new_answer_and_a_wrong_count_ends_the_trust(render):
    answer(render(talk(3)))
    trusted = render(talk(3))
    trusted.trial.judge(count_ids(trusted.token_ids), False)
    sure = answer(render(talk(3)))
    assert render(talk(3)).is_exact
    sure.trial.judge(count_ids(sure.token_ids) + 1, True)
    assert not answer(render(talk(3))).is_exact
