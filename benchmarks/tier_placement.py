"""Policy `warm` with host memory and pulls, simulated on the two traces of placement.py.

The peer is the best of `dynamo` and both llm-d rules, with their weights for the tier. A peer that is far behind on
seed 0 is not run again.
"""

import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click
from placement import AGENTS, CHAT, CLOSE_RATIO, TAIL_TARGET, Case, average, measure

from warmroute.lab.results import Result
from warmroute.lab.simulation.cluster import Setup, Simulation
from warmroute.lab.simulation.peers import PEER_RULES
from warmroute.lab.trace import TraceError, TrafficTrace, read_trace

HOST_GIB = 210
PEERS = ("dynamo", "llm-d", "llm-d-precise")
AGAINST_PEERS = {(CHAT, 3): 0.92, (CHAT, 3.5): 0.8, (AGENTS, 1): 0.95, (AGENTS, 1.4): 0.75}
WITH_PULLS = {(CHAT, 3.5): (0.88, 0.30), (AGENTS, 1.4): (0.7, 0.92)}
"""The most for the mean against no pulls, and the least hit rate."""
WITHOUT_TIER = [(CHAT, 3), (AGENTS, 1)]
LINK_SPEEDS, USUAL_LINK_SPEED, ANY_LINK_TARGET = (0.5, 3, 12, 50), 12, 1.1
FILLS, PEAK_TARGET = (0.5, 0.75, 1), 0.9
"""Where to look for the peak, in parts of the conversations that fill all memory."""

Check = tuple[str, bool]


@dataclass
class Lab:
    traces: dict[str, TrafficTrace]
    seeds: int
    keep: Path
    overloaded_workers: int = Setup.workers

    def run(self, setting: tuple[str, float], policy: str = "warm", seeds: int = 1, **changes: float) -> Result:
        changes = {name: value for name, value in changes.items() if value}
        variation = ", ".join(f"{name} {value:g}" for name, value in sorted(changes.items()))
        case = Case(*setting, 0, variation, changes)
        return average([measure(self.traces[case.trace], case, policy, seed, self.keep) for seed in range(seeds)])


def at_most(what: str, ours: float, theirs: float, target: float) -> Check:
    text = f"{what}: {1000 * ours:,.1f} against {1000 * theirs:,.1f} ms, {ours / theirs:.2f}x, target {target}x"
    return text, ours / theirs <= target


def against_peers(lab: Lab) -> Iterator[Check]:
    for setting, target in AGAINST_PEERS.items():
        means = {peer: lab.run(setting, peer, host_cache_gib=HOST_GIB).ttft_mean_seconds for peer in PEERS}
        close = [peer for peer, mean in means.items() if mean <= CLOSE_RATIO * min(means.values())]
        warm, *peers = (lab.run(setting, policy, lab.seeds, host_cache_gib=HOST_GIB) for policy in ("warm", *close))
        peer = min(peers, key=lambda result: result.ttft_mean_seconds)
        title = "{} at {:g}x, against {}".format(*setting, peer.policy)
        yield at_most(f"{title}, mean", warm.ttft_mean_seconds, peer.ttft_mean_seconds, target)
        yield at_most(f"{title}, p99", warm.ttft_p99_seconds, peer.ttft_p99_seconds, TAIL_TARGET)
        yield at_most(f"{title}, per token", warm.tpot_mean_seconds, peer.tpot_mean_seconds, TAIL_TARGET)


def with_pulls(lab: Lab) -> Iterator[Check]:
    for setting, (target, least_hit_rate) in WITH_PULLS.items():
        without, pulling = (
            lab.run(setting, seeds=lab.seeds, host_cache_gib=HOST_GIB, link_gb_per_second=speed)
            for speed in (0, USUAL_LINK_SPEED)
        )
        title = "{} at {:g}x, pulls at {} GB/s".format(*setting, USUAL_LINK_SPEED)
        yield at_most(f"{title}, mean", pulling.ttft_mean_seconds, without.ttft_mean_seconds, target)
        text = f"{title}, hit rate: {pulling.hit_rate:.1%}, target {least_hit_rate:.0%}"
        yield text, pulling.hit_rate >= least_hit_rate


def on_any_link(lab: Lab) -> Iterator[Check]:
    for gib, settings in ((HOST_GIB, WITH_PULLS), (0, WITHOUT_TIER)):
        for setting in settings:
            for speed in LINK_SPEEDS:
                without = lab.run(setting, seeds=lab.seeds, host_cache_gib=gib)
                pulling = lab.run(setting, seeds=lab.seeds, host_cache_gib=gib, link_gb_per_second=speed)
                title = "{} at {:g}x, {} GiB, pulls at {} GB/s".format(*setting, gib, speed)
                yield at_most(title, pulling.ttft_mean_seconds, without.ttft_mean_seconds, ANY_LINK_TARGET)


def under_overload(lab: Lab) -> Iterator[Check]:
    simulation = Simulation(lab.traces[AGENTS], Setup(host_cache_gib=HOST_GIB))
    memory_tokens = lab.overloaded_workers * (simulation.cache_tokens + simulation.host_tokens)
    filling = memory_tokens / statistics.fmean(request.prompt_tokens for request in simulation.requests)

    def run(policy: str, fill: float, seeds: int = lab.seeds) -> Result:
        sizes = {"workers": lab.overloaded_workers, "conversations": round(fill * filling)}
        return lab.run((AGENTS, 1), policy, seeds, host_cache_gib=HOST_GIB, **sizes)

    warm = run("warm", 2)
    ours = warm.turns_per_second
    peak = max(ours, *(run("warm", fill).turns_per_second for fill in FILLS))
    title = f"{round(2 * filling)} conversations, {ours:.2f} turns/s"
    waits = f"hit rate {warm.hit_rate:.0%}, longest wait {warm.ttft_max_seconds:,.0f} s"
    yield (
        f"{title} ({waits}): {ours / peak:.2f}x our peak of {peak:.2f}, target {PEAK_TARGET}x",
        ours >= PEAK_TARGET * peak,
    )
    for peer in PEER_RULES:
        theirs = run(peer, 2, seeds=1).turns_per_second
        if CLOSE_RATIO * theirs > ours:
            theirs = run(peer, 2).turns_per_second
        yield f"{title}, against {peer}'s {theirs:.2f}", ours > theirs


PARTS = {"peers": against_peers, "pulls": with_pulls, "links": on_any_link, "overload": under_overload}


@click.command(help=__doc__)
@click.argument("conversation", type=Path)
@click.argument("coding_agents", type=Path)
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="May be repeated.  [default: all]")
@click.option("--seeds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--overloaded-workers", "workers", type=click.IntRange(min=1), default=Setup.workers, show_default=True)
@click.option("--keep", type=Path, help="A folder in which each result is kept, and found again by a later run.")
def main(
    conversation: Path, coding_agents: Path, parts: tuple[str, ...], seeds: int, workers: int, keep: Path | None
) -> None:
    try:
        traces = {CHAT: read_trace(conversation), AGENTS: read_trace(coding_agents)}
    except TraceError as error:
        raise click.ClickException(str(error)) from None
    with tempfile.TemporaryDirectory() as scratch:  # The parts share runs.
        lab = Lab(traces, seeds, keep or Path(scratch), workers)
        lab.keep.mkdir(parents=True, exist_ok=True)
        met = []
        for part in parts or PARTS:
            for text, is_met in PARTS[part](lab):
                print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
                met.append(is_met)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
