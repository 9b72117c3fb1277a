"""Real Codex and Claude Code in front of two real vLLM servers. `make test-agents` runs these."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_agents.agents import AGENTS, TURN_SECONDS
from tests.real_agents.rig import Servers, pasted_serve, two_routers, wait_for_records
from tests.real_vllm.scripted import END, set_answers, write_tiny_model
from tests.support.chat import published_template
from tests.support.waiting import block_until

pytestmark = pytest.mark.timeout(1500)

BLOCK_TOKENS = 32
SESSIONS = 2
TURNS = 5
REQUESTS_OF_A_TURN = 2
THOUGHT = "Some almanac in this folder should say so. I will read it."


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with Servers(write_tiny_model(tmp_path_factory.mktemp("model"), published_template("qwen3_5_think"))) as servers:
        yield servers


def hold_turn(agent, model, harbour, session=None):
    """The model thinks and has a file read. Only if what the file holds comes back does it give the answer."""
    question = f"When is high tide at {harbour}?"
    table = f"{harbour}: high water 06:40"
    answer = f"At {harbour} the tide is high at twenty to seven, and the ferry leaves soon after that."
    (agent.work / f"tide-tables-of-{harbour}.txt").write_text(table)
    argument = f"<parameter={agent.shell_key}>\ncat tide-tables-of-{harbour}.txt\n</parameter>"
    call = f"<tool_call>\n<function={agent.shell_tool}>\n{argument}\n</function>\n</tool_call>"
    script = {
        question: f"{THOUGHT}\n</think>\n\n{call}{END}",
        table: f"That settles it.\n</think>\n\n{answer}{END}",
    }
    set_answers(model, script)
    turn = agent.ask(question, session)
    assert (turn.tool_outputs, turn.answer, turn.complaints) == ([table], answer, [])
    return turn


def assert_served_exactly(records):
    for record in records:  # pytest shows this on a failure, and with -s.
        print(record["route"], "router", record["router"], *record["prompts"])
    assert {record["outcome"] for record in records} == {"ok"}
    assert not any(record["placed_by_messages"] for record in records)
    assert not any(record["is_estimate"] for record in records if not record["failovers"])
    predicted = [record["prompts"][0]["predicted_cached_tokens"] for record in records]
    assert predicted == [record["cached_tokens"] for record in records]


def test_two_sessions_of_each_agent_hit_as_predicted_through_two_routers(servers, tmp_path):
    """As one tenant, the agents would share the start of their prompts, and so a server."""
    agents = [kind(tmp_path, f"key-of-{kind.command}") for kind in AGENTS]
    keys = [f"--api-key={kind.command}=key-of-{kind.command}" for kind in AGENTS]
    with two_routers(servers.model, servers.two_urls(), tmp_path, *keys) as front:
        for number in range(SESSIONS):
            sessions = dict.fromkeys(agents)
            for turn, agent in itertools.product(range(TURNS), agents):
                sessions[agent] = hold_turn(agent, servers.model, f"pier-{number}{turn}", sessions[agent]).session
        logs = [front.records(agent.route) for agent in agents]

    assert_served_exactly([record for records in logs for record in records])
    assert len({record["prompts"][0]["worker"] for records in logs for record in records}) == 2
    for records in logs:
        assert len(records) == SESSIONS * TURNS * REQUESTS_OF_A_TURN
        assert {record["router"] for record in records} == {0, 1}
        assert all(record["cached_tokens"] > 0.9 * record["prompt_tokens"] for record in records[1:])


@pytest.mark.parametrize("kind", AGENTS)
def test_the_recipes_work_as_pasted(kind, servers, tmp_path):
    agent = kind(tmp_path)
    log = tmp_path / "usage.jsonl"
    with pasted_serve(servers.model, servers.two_urls(), log):
        hold_turn(agent, servers.model, "the-quay")
        call, result = wait_for_records([log], agent.route, REQUESTS_OF_A_TURN)

    assert_served_exactly([call, result])
    assert result["cached_tokens"] > call["prompt_tokens"] - BLOCK_TOKENS


@pytest.mark.parametrize(
    ("last_said", "already_passed", "failovers"),
    [
        pytest.param("folder should say", b" folder", [1, 0], id="in-its-thought"),
        pytest.param("cat tide-tables", b" read", [1, 0], id="in-a-tool-call"),
        pytest.param("twenty to seven", b" twenty", [0, 1], id="in-its-answer"),
    ],
)
@pytest.mark.parametrize("kind", AGENTS)
def test_a_reply_outlives_a_server_that_is_killed(kind, last_said, already_passed, failovers, servers, tmp_path):
    agent = kind(tmp_path)
    with two_routers(servers.model, servers.two_urls(), tmp_path) as front, ThreadPoolExecutor() as pool:
        whole = hold_turn(agent, servers.model, "pier-1")
        servers.stall_at(last_said)
        asking = pool.submit(hold_turn, agent, servers.model, "pier-2", whole.session)
        block_until(lambda: servers.has_stalled() or asking.done(), seconds=TURN_SECONDS)
        assert not asking.done(), asking.result()
        block_until(lambda: already_passed in front.exchanges[-1].reply)
        servers.kill_stalled()
        cut = asking.result()
        hold_turn(agent, servers.model, "pier-3", cut.session)
        records = front.records(agent.route)

    assert [record["failovers"] for record in records] == [0, 0, *failovers, 0, 0], "the agent sent a request again"
    assert_served_exactly(records)
    counts = [record["completion_tokens"] for record in records]
    assert counts == counts[:REQUESTS_OF_A_TURN] * 3
    assert front.exchanges[-1].request.count(f'"{THOUGHT}'.encode()) == 3, "the agent has not kept each thought whole"
