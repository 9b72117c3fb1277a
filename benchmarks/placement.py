"""Policy `warm` against our reading of five other routers' rules, simulated on two real traces.

Both traces are in Mooncake's format; docs/placement.md says where they come from. Each target is a ratio to the
peer with the lowest mean time to first token in that setting. The tables show seed 0. In the base settings, `warm`
and the peers that come close to the best are then judged over more seeds.
"""

import statistics
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import click
import msgspec

from warmroute.cli.lab import format_results
from warmroute.lab.plot import Setting, draw
from warmroute.lab.results import Result
from warmroute.lab.simulation.cluster import Setup, Simulation
from warmroute.lab.simulation.peers import PEER_RULES, POLICY_NAMES
from warmroute.lab.trace import TraceError, TrafficTrace, read_trace

CHAT, AGENTS = "conversation", "coding-agents"
TAIL_TARGET, POOLED_SHARE_TARGET = 1.05, 0.85
CLOSE_RATIO = 1.05


@dataclass(frozen=True)
class Case:
    trace: str
    speedup: float
    mean_target: float
    variation: str = ""
    changes: dict[str, object] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.trace} at {self.speedup:g}x" + (f", {self.variation}" if self.variation else "")


BASE_CASES = [Case(CHAT, 2, 1.02), Case(CHAT, 3, 0.95), Case(AGENTS, 0.8, 0.9), Case(AGENTS, 1, 0.65)]
VARIED_CASES = [
    Case(trace, speedup, target, variation, changes)
    for variation, target, changes in (
        ("two routers, 100 ms of index lag", 1.0, {"routers": 2, "index_lag_seconds": 0.1}),
        ("half the workers half as fast", 1.0, {"worker_speeds": (1.0, 0.5)}),
        ("four times the memory", 1.05, {"cache_tokens": 4 * Setup.cache_tokens}),
        ("16 workers", 1.05, {"workers": 16}),
    )
    for trace, speedup in ((CHAT, 3), (AGENTS, 1))
]


def measure(trace: TrafficTrace, case: Case, policy: str, seed: int, folder: Path | None) -> Result:
    kept = folder / f"{case.title} {policy} {seed}.json" if folder else None
    if kept and kept.exists():
        return msgspec.json.decode(kept.read_bytes(), type=Result)
    started = time.process_time()
    result = Simulation(trace, Setup(speedup=case.speedup, seed=seed, **case.changes)).run(policy)
    seconds = time.process_time() - started
    click.echo(
        f"{case.title}: {policy}, seed {seed}: {result.ttft_mean_seconds:.3f} s ({seconds:.0f} s of CPU)", err=True
    )
    if kept:
        kept.write_bytes(msgspec.json.encode(result))
    return result


def average(results: list[Result]) -> Result:
    figures = ("ttft_mean_seconds", "ttft_p50_seconds", "ttft_p99_seconds", "tpot_mean_seconds", "hit_rate")
    figures += ("turns_per_second",)
    means = {name: statistics.fmean(getattr(result, name) for result in results) for name in figures}
    return replace(results[0], **means, ttft_max_seconds=max(result.ttft_max_seconds for result in results))


def contenders(results: list[Result]) -> list[str]:
    means = {result.policy: result.ttft_mean_seconds for result in results if result.policy in PEER_RULES}
    return ["warm", *(policy for policy, mean in means.items() if mean <= CLOSE_RATIO * min(means.values()))]


def judge(case: Case, results: list[Result], pooled_hit_rate: float) -> bool:
    warm = next(result for result in results if result.policy == "warm")
    peer = min((result for result in results if result.policy in PEER_RULES), key=lambda r: r.ttft_mean_seconds)
    ratios = {"mean": (warm.ttft_mean_seconds / peer.ttft_mean_seconds, case.mean_target)}
    if not case.variation:
        ratios["p99"] = warm.ttft_p99_seconds / peer.ttft_p99_seconds, TAIL_TARGET
        ratios["time per output token"] = warm.tpot_mean_seconds / peer.tpot_mean_seconds, TAIL_TARGET
    checks = [
        (f"{name}: {ratio:.3f}x {peer.policy}'s, target {target}x", ratio <= target)
        for name, (ratio, target) in ratios.items()
    ]
    if not case.variation:
        share = warm.hit_rate / pooled_hit_rate
        text = f"hit rate: {share:.1%} of the pooled cache's {pooled_hit_rate:.1%}, target {POOLED_SHARE_TARGET:.0%}"
        checks.append((text, share >= POOLED_SHARE_TARGET))
    for text, is_met in checks:
        print(f"{text}: {'met' if is_met else 'MISSED'}")
    return all(is_met for _, is_met in checks)


@click.command(help=__doc__)
@click.argument("conversation", type=Path)
@click.argument("coding_agents", type=Path)
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True, help="For the base settings.")
@click.option("--keep", type=Path, help="A folder in which each result is kept, and found again by a later run.")
@click.option("--plot", type=Path, help="Draw the heavier base setting of each trace in this file.")
def main(conversation: Path, coding_agents: Path, seeds: int, keep: Path | None, plot: Path | None) -> None:
    try:
        traces = {CHAT: read_trace(conversation), AGENTS: read_trace(coding_agents)}
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    met, settings = [], []
    for case in BASE_CASES + VARIED_CASES:
        trace, policies = traces[case.trace], ("warm", *PEER_RULES) if case.variation else POLICY_NAMES
        results = [measure(trace, case, policy, 0, keep) for policy in policies]
        pooled = Simulation(trace, Setup(speedup=case.speedup, **case.changes)).pooled_hit_rate()
        print(f"\n{case.title}\n{format_results('policy', results)}")
        judged = results
        if not case.variation:
            judged = [average([measure(trace, case, p, n, keep) for n in range(seeds)]) for p in contenders(results)]
        met.append(judge(case, judged, pooled))
        drawn = [result for result in results if result.policy != "round-robin"]
        settings.append(Setting(f"{case.title}, simulated on {Setup.workers} workers", drawn, pooled))
    if plot:
        draw(plot, settings[1 : len(BASE_CASES) : 2])
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
