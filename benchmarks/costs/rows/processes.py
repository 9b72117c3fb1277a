"""CPU time for each request with two router processes, against that with one: for agent turns, and for warm ids."""

from collections.abc import Sequence

from rig import verdict

from costs.apis import CHAT
from costs.replies import check
from costs.rounds import Cost, median_by_process, ratios, take_turns
from costs.rows.ids import Prompts, over_http
from costs.rows.turns import STEP_SECONDS, compare_turns
from costs.stage import Stage

_TARGET = 1.15
_BUSY_SHARE = 0.05


async def measure_processes(stage: Stage) -> list[bool]:
    await stage.start_servers(STEP_SECONDS)
    contenders = [await stage.start_ours("--processes", count) for count in ("2", "1")]
    turns = await compare_turns(stage, CHAT, contenders)
    prompts = Prompts(stage, are_warm=True)
    rounds = {contender.name: over_http(stage, contender, prompts) for contender in contenders}
    ids = await take_turns(stage.settings.rounds, rounds, "prompt")
    met = []
    for kind, (two, one) in {"warm agent turn": turns, "warm id prompt": ids}.items():
        check(_busy_children(two) >= 2, f"one of the two processes took every {kind}")
        met.append(verdict(f"CPU per {kind} with two processes, against one", ratios(two, one), _TARGET))
    return met


def _busy_children(costs: Sequence[Cost]) -> int:
    """Apart from Redis. The first process is `serve` itself."""
    seconds = median_by_process(costs)
    least_seconds = _BUSY_SHARE * sum(seconds.values())
    _, *children = seconds
    return sum(seconds[name] > least_seconds for name in children if not name.startswith(("redis", "valkey")))
