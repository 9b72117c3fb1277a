"""The prompts by which a mirror locates stores whose parents it never saw."""

from warmroute_proto.token_ids import pack_ids
from warmroute_workers.bridge.mirror.recent_prompts import RecentPrompts, SentPrompt

TALK = list(range(2000))
OTHER = list(range(3000, 3064))


def remember(*prompts):
    recent = RecentPrompts()
    for each in prompts:
        with recent.running(each):
            pass
    return recent


def holders(recent, token_ids):
    return [holder for holder, _ in recent.find(pack_ids(token_ids[16:32]), "", 16)]


def test_a_long_conversation_is_kept_once_and_crowds_out_no_other():
    other = SentPrompt(pack_ids(OTHER))
    turns = [SentPrompt(pack_ids(TALK[:end]), is_announced=True) for end in range(40, 2000, 40)]
    recent = remember(other, *turns)
    assert holders(recent, TALK) == turns[-1:]
    assert holders(recent, OTHER) == [other]


def test_a_turn_stays_while_its_events_are_awaited():
    turns = [SentPrompt(pack_ids(TALK[:end])) for end in (100, 200)]
    assert holders(remember(*turns), TALK) == turns


def test_a_prompt_stays_unless_a_later_one_has_all_of_it_under_the_same_salt():
    first = SentPrompt(pack_ids(TALK[:100]), is_announced=True)
    for later in (
        SentPrompt(pack_ids(TALK[:99])),
        SentPrompt(pack_ids([TALK[0] + 1, *TALK[1:200]])),
        SentPrompt(pack_ids(TALK[:200]), cache_key="salt"),
    ):
        assert holders(remember(first, later), TALK) == [first, later]
