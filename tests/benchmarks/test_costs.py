"""That the router's benchmark sends what it says, and counts what it should."""

import statistics
import subprocess
import sys
from itertools import pairwise

import msgspec
import pytest
from costs.apis import AGENT_APIS, CHAT, MESSAGES
from costs.conversations import STEP_TOKENS, Conversation, write_agent
from costs.replies import CheckError, Counts, Stream
from costs.rounds import Meter
from costs.rows.turns import check_warm_turns
from costs.stage import Contender
from costs.texts import Texts

from tests.support.models import byte_tokenizer
from warmroute_router.apis.chats import chat_of_completion, chat_of_message, chat_of_response

BURN = """
import sys, threading, time
def burn():
    while time.thread_time() < 0.2:
        pass
print(flush=True)
sys.stdin.readline()
thread = threading.Thread(target=burn)
thread.start()
thread.join()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def conversation():
    texts = Texts(byte_tokenizer([]))
    return Conversation(write_agent(texts), texts, STEP_TOKENS)


@pytest.mark.parametrize(
    ("api", "read"), list(zip(AGENT_APIS, (chat_of_completion, chat_of_response, chat_of_message), strict=True))
)
def test_each_turn_extends_the_last_and_they_average_60_messages(conversation, api, read):
    turns = [conversation.opening(), *conversation.next_run()]
    chats = [read(msgspec.json.decode(api.take_turn(turn, 1))) for turn in turns]

    assert statistics.mean(len(chat.messages) for chat in chats[1:]) == 60
    assert {len(chat.tools) for chat in chats} == {20}
    assert all(later.messages[:-2] == earlier.messages for earlier, later in pairwise(chats))


def test_no_turn_adds_text_that_was_sent_before(conversation):
    results = [turn.steps[-1].result for _ in range(20) for turn in conversation.next_run()]
    endings = [result[-250:] for result in results]
    assert len(set(endings)) == len(endings)


def test_a_token_counts_when_its_event_is_whole():
    role = b'data: {"id":"a","choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
    token = b'data: {"id":"a","choices":[{"delta":{"content":"x"}}]}\n\n'
    stream = Stream(CHAT, pieces=[(1, role + token[:9]), (2, token[9:] + token), (3, b"data: [DONE]\n\n")])

    assert stream.token_moments == [2, 2]
    with pytest.raises(CheckError, match="without its usage"):
        _ = stream.counts


def test_an_error_inside_a_stream_fails_the_row():
    stream = Stream(MESSAGES, pieces=[(1, b'event: error\ndata: {"type":"error","error":{"message":"lost"}}\n\n')])
    with pytest.raises(CheckError, match="lost"):
        _ = stream.token_moments


@pytest.mark.parametrize(("counts", "problem"), [(Counts(48_000, 13_000), "not warm"), (Counts(9000, 8990), "average")])
def test_cold_or_short_turns_fail_the_row(counts, problem):
    with pytest.raises(CheckError, match=problem):
        check_warm_turns("a router", [counts])


async def test_the_meter_counts_a_childs_thread_that_has_ended():
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", BURN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:  # noqa: ASYNC220
        shell.stdout.readline()
        meter = Meter(Contender("a shell", "", shell.pid))
        async with meter.whole_work():
            shell.stdin.write(b"\n")
            shell.stdout.readline()
        assert meter.cost_of_each(2).seconds == pytest.approx(0.1, abs=0.02)
