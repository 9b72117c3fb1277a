import json
import random
from dataclasses import astuple, replace

import pytest
from click.testing import CliRunner
from msgspec import structs

from tests.support.cluster import prompt
from tests.support.placements import assign, placement_of, ticket
from warmroute.cli import main
from warmroute.lab.simulation.arrivals import find_conversations
from warmroute.lab.simulation.clock import Clock
from warmroute.lab.simulation.cluster import Setup, Simulation
from warmroute.lab.simulation.peers import POLICY_NAMES, make_policy
from warmroute.lab.simulation.transfers import Wires
from warmroute.lab.trace import Row, TrafficTrace
from warmroute.lab.workload import generate_trace
from warmroute_proto.link.jobs import Gauges, Load, Speeds
from warmroute_router.placement.placer import Placer
from warmroute_workers.cache.scheduler import Scheduler

TWO_TURNS = TrafficTrace("two turns", [Row(0, 1024, 3, (1, 2)), Row(5000, 1100, 1, (1, 2, 3))])


def crowded_trace(seed):
    """Short blocks and repeated prompts, which in a small cache bring waiting, eviction and preemption."""
    rng = random.Random(seed)
    rows = []
    for _ in range(40):
        blocks = rng.randint(1, 6)
        tokens = 16 * blocks - rng.choice([0, 0, 7, 15])
        rows.append(Row(rng.randrange(2000), tokens, rng.randint(1, 70), tuple(rng.choices([0, 1], k=blocks))))
    return TrafficTrace("crowded", rows, block_tokens=16)


def test_times_follow_the_time_model_and_hits_the_hit_rule():
    def prefill(start, end):
        return 6e-3 + sum(27e-6 + before * 1e-9 for before in range(start, end))

    for speed in (1, 0.5):
        simulation = Simulation(TWO_TURNS, Setup(workers=2, worker_speeds=(speed,)))
        result = simulation.run("warm")
        assert result.ttft_mean_seconds == pytest.approx((prefill(0, 1024) + prefill(1024, 1100)) / 2 / speed)
        assert result.ttft_p99_seconds == pytest.approx(prefill(0, 1024) / speed)
        assert result.tpot_mean_seconds == pytest.approx((6e-3 + 1025.5 * 43e-9) / speed)
        assert result.hit_rate == simulation.pooled_hit_rate() == 1024 / 2124


@pytest.mark.parametrize(("block_tokens", "cached_tokens"), [(16, 1024), (300, 900), (1024, 1024)])
def test_other_block_sizes_share_what_the_trace_shares(block_tokens, cached_tokens):
    assert Simulation(TWO_TURNS, Setup(block_tokens=block_tokens)).run("warm").hit_rate == cached_tokens / 2124


def test_a_lagging_index_hides_recent_blocks():
    rates = [Simulation(TWO_TURNS, Setup(index_lag_seconds=lag)).run("warm").hit_rate for lag in (4, 6)]
    assert rates == [1024 / 2124, 0]


@pytest.mark.parametrize("seed", range(8))
def test_many_steps_at_once_equal_single_steps(seed, monkeypatch):
    setup = Setup(workers=2, cache_tokens=256, block_tokens=16, seed=seed, routers=1 + seed % 2)
    simulation, policy = Simulation(crowded_trace(seed), setup), ["round-robin", "smg"][seed // 4]
    count, seen = Scheduler.count_like_steps, []

    def count_and_note(scheduler, chunks):
        seen.append((count(scheduler, chunks), scheduler.preemptions))
        return seen[-1][0]

    monkeypatch.setattr(Scheduler, "count_like_steps", count_and_note)
    at_once = simulation.run(policy)
    assert any(steps > 4 and preemptions for steps, preemptions in seen)
    monkeypatch.setattr(Scheduler, "count_like_steps", lambda *_: 1)
    assert astuple(at_once)[1:-1] == pytest.approx(astuple(simulation.run(policy))[1:-1], rel=1e-9)


def test_a_policy_is_not_told_how_long_an_output_will_be(monkeypatch):
    arrive, limits = Placer.arrive, []

    def note(placement, tickets):
        limits.extend(ticket.prompt.sampling.max_tokens for ticket in tickets)
        arrive(placement, tickets)

    monkeypatch.setattr(Placer, "arrive", note)
    Simulation(TWO_TURNS, Setup(cache_tokens=4096)).run("warm")
    assert limits == [4096, 4096]


def test_warm_beats_round_robin_on_the_generated_workload_with_two_routers():
    trace = generate_trace(0)
    simulation = Simulation(replace(trace, rows=sorted(trace.rows)[:200]), Setup(workers=4, routers=2))
    warm, blind = simulation.run("warm"), simulation.run("round-robin")
    assert warm.ttft_mean_seconds < 0.7 * blind.ttft_mean_seconds
    assert warm.hit_rate > 0.9 * simulation.pooled_hit_rate()


@pytest.mark.parametrize(
    ("policy", "blocks", "others", "pinned_tokens", "expected"),
    [
        ("smg", 40, Load(100, 0, 100), 0, "a"),
        ("smg", 40, Load(140, 0, 140), 0, "b"),
        ("smg", 30, Load(1, 0, 1), 0, "b"),
        ("dynamo", 50, Load(1, 300, 400), 0, "a"),
        ("dynamo", 50, Load(1, 300, 600), 0, "b"),
        ("llm-d", 70, Load(1, 10, 10), 0, "a"),
        ("llm-d", 70, Load(1, 10, 10), 100_000, "b"),
        ("llm-d-precise", 80, Load(1, 280_000, 280_000), 0, "a"),
        ("llm-d-precise", 80, Load(1, 290_000, 290_000), 0, "b"),
        ("llm-d-precise", 79, Load(1, 2000, 2000), 0, "b"),
        ("lmetric", 75, Load(2, 100, 100), 0, "a"),
        ("lmetric", 75, Load(3, 100, 100), 0, "b"),
    ],
)
def test_each_peers_rule_leaves_a_warm_worker_where_it_should(policy, blocks, others, pinned_tokens, expected):
    placement = Placer(make_policy(policy, random.Random(0)))
    for worker in placement_of("ab").workers:
        placement.add_worker(worker.member, worker.report)
    warm = placement.workers[0]
    warm.take_report(structs.replace(warm.report, others=others, gauges=Gauges(pinned_tokens=pinned_tokens)))
    assert [name for name, _ in assign(placement, 0, ticket(prompt(0, 1600), a=blocks)).values()] == [expected]


@pytest.fixture
def simulate(tmp_path):
    fields = ("timestamp", "input_length", "output_length", "hash_ids")
    rows = [json.dumps({name: getattr(row, name) for name in fields}) for row in TWO_TURNS.rows]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(rows))
    return lambda *arguments: CliRunner().invoke(main, ["simulate", "--trace", str(path), *map(str, arguments)])


def test_the_command_prints_a_table_and_draws_it(simulate, tmp_path):
    (odd_name := tmp_path / "$_$.jsonl").symlink_to("trace.jsonl")  # matplotlib would read that as a formula.
    done = simulate("--trace", odd_name, "--plot", tmp_path / "plot.svg")
    assert [line.split()[0] for line in done.stdout.splitlines()[3:10]] == list(POLICY_NAMES)
    assert "One pooled cache would hit 48.2%" in done.stdout
    assert "our reading" in done.stdout
    assert "Simulating lmetric" in done.stderr
    assert "llm-d-precise" in (tmp_path / "plot.svg").read_text()


def test_the_command_prints_json_and_counts_prompts_that_fit_no_cache(simulate):
    done = simulate("--json", "--policy", "smg", "--policy", "warm", "--kv-cache-tokens", 1088, "--block-size", 64)
    answer = json.loads(done.stdout)
    assert [(result["policy"], result["requests"]) for result in answer["results"]] == [("smg", 1), ("warm", 1)]
    assert (answer["pooled_hit_rate"], answer["refused_requests"]) == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--trace", "missing.jsonl"], "missing.jsonl: cannot read it: No such file"),
        (["--kv-cache-tokens", 600], "no prompt of trace.jsonl fits"),
        (["--kv-cache-tokens", 100], "less than --block-size 512"),
        (["--workers", 1, "--worker-speed", 1, "--worker-speed", 0.5], "more often than there are --workers"),
        (["--speedup", "nan"], "not a number"),
        (["--plot", "plot.txt"], "must end in one of .png"),
        (["--plot", "missing/plot.png"], "no folder missing"),
    ],
)
def test_bad_input_is_refused_before_any_work(simulate, arguments, problem):
    done = simulate(*arguments)
    assert done.exit_code
    assert problem in done.stderr
    assert "Simulating" not in done.stderr


def test_a_block_size_for_no_trace_is_refused():
    done = CliRunner().invoke(main, ["simulate", "--trace-block-size", "16", "--policy", "round-robin"])
    assert (done.exit_code, "needs --trace" in done.stderr) == (2, True)


EVICTED = TrafficTrace(
    "evicted", [Row(0, 1024, 1, (1, 2)), Row(1000, 1500, 1, (3, 4, 5)), Row(2000, 1100, 1, (1, 2, 6))]
)


def test_an_evicted_prefix_comes_back_from_host_memory_in_the_time_of_its_bytes():
    setup = Setup(workers=1, cache_tokens=1536)
    assert Simulation(EVICTED, setup).run("warm").hit_rate == 0
    result = Simulation(EVICTED, replace(setup, host_cache_gib=1)).run("warm")
    assert result.hit_rate == 1024 / 3624
    prefills = [6e-3 + Speeds().prefill_seconds(*span) for span in ((0, 1024), (0, 1500), (1024, 1100))]
    assert 3 * result.ttft_mean_seconds - sum(prefills) == pytest.approx(1024 * 2**17 / 50e9, rel=0.01)


def test_flows_share_a_link_at_their_busiest_end():
    clock, done_at = Clock(), {}
    wires = Wires(clock, 10)
    for name, ends, size in (("short", "ab", 10), ("long", "ac", 30), ("apart", "de", 30)):
        wires.send(tuple(ends), size, lambda name=name: done_at.update({name: clock.now}))
    clock.run()
    assert done_at == {"short": 2, "apart": 3, "long": 4}


def test_pulls_shorten_the_wait_on_a_fast_link_and_do_no_harm_on_a_slow_one():
    trace = generate_trace(0)
    trace = replace(trace, rows=sorted(trace.rows)[:300])
    without, slow, fast = (
        Simulation(trace, Setup(workers=3, speedup=1.5, host_cache_gib=210, link_gb_per_second=speed)).run("warm")
        for speed in (0, 0.5, 50)
    )
    assert fast.ttft_mean_seconds < 0.9 * without.ttft_mean_seconds
    assert slow.ttft_mean_seconds < 1.1 * without.ttft_mean_seconds


def test_a_turn_waits_for_the_last_reply_and_then_for_its_pause(simulate):
    assert [len(turns) for turns in find_conversations(TWO_TURNS.schedule(1, 0))] == [2]
    (result,) = json.loads(simulate("--conversations", 200, "--policy", "warm", "--json").stdout)["results"]
    assert result["requests"] == 800
    assert 0.3 < result["hit_rate"] <= 1024 / 2124  # Only second turns hit, since each round has new prefixes.
    assert "turns/s" in simulate("--conversations", 3, "--policy", "warm").stdout
    rows = [Row(5000 * turn, 1024, 1, (1, 2)) for turn in range(300)]
    result = Simulation(TrafficTrace("one long chat", rows), Setup(conversations=3)).run("warm")
    assert result.turns_per_second == pytest.approx(3 / (5 + result.ttft_mean_seconds), rel=0.02)


def test_the_pooled_cache_gets_the_conversations_as_they_were_run():
    rows = [Row(1000 * turn, 1100, 1, (at, at + 1, at + 2)) for turn in range(2) for at in range(0, 60, 3)]
    simulation = Simulation(TrafficTrace("chats at once", rows), Setup(workers=1, cache_tokens=4096, conversations=1))
    assert simulation.run("warm").hit_rate == simulation.pooled_hit_rate() == 512 / 1100
