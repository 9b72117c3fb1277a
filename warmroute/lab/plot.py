"""Draws results as bars, one row of panels for each setting."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from warmroute.lab.results import Result

_OURS, _THEIRS = "#d9480f", "#8d99a6"
_WIDEST_RATIO = 4
"""A bar is cut at this many times the shortest, or one collapsed policy would flatten the rest."""

_TIMES: dict[str, Callable[[Result], float]] = {
    "mean time to first token (s)": lambda result: result.ttft_mean_seconds,
    "p99 time to first token (s)": lambda result: result.ttft_p99_seconds,
    "time per output token (ms)": lambda result: 1000 * (result.tpot_mean_seconds or 0),
}


class Setting(NamedTuple):
    title: str
    results: Sequence[Result]
    pooled_hit_rate: float


def draw(path: Path, settings: Sequence[Setting]) -> None:
    """Raises OSError."""
    height = sum(1 + 0.26 * len(setting.results) for setting in settings)
    figure = Figure(figsize=(11, height), layout="constrained")
    for row, setting in zip(figure.subfigures(len(settings), squeeze=False).flat, settings, strict=True):
        row.suptitle(
            setting.title, x=0.01, horizontalalignment="left", fontweight="bold", fontsize=11, parse_math=False
        )
        *panels, last = row.subplots(1, len(_TIMES) + 1, sharey=True)
        policies = [result.policy for result in setting.results]
        for axes, (label, measure) in zip(panels, _TIMES.items(), strict=True):
            values = [measure(result) for result in setting.results]
            _bars(axes, label, policies, values, min(max(values), _WIDEST_RATIO * min(values)) or 1)
        rates = [100 * (result.hit_rate or 0) for result in setting.results]
        pooled = 100 * setting.pooled_hit_rate
        _bars(last, f"hit rate (%); pooled cache {pooled:.1f}", policies, rates, max(*rates, pooled, 1))
        last.invert_yaxis()
    figure.savefig(path, dpi=130)


def _bars(axes: Axes, label: str, policies: list[str], values: list[float], limit: float) -> None:
    colours = [_OURS if policy == "warm" else _THEIRS for policy in policies]
    bars = axes.barh(policies, [min(value, limit) for value in values], color=colours, height=0.7)
    texts = [("\N{RIGHTWARDS ARROW} " * (v > limit)) + (f"{v:,.0f}" if v >= 100 else f"{v:#.3g}") for v in values]
    axes.bar_label(bars, texts, padding=3, fontsize=9)
    axes.set_title(label, loc="left", fontsize=10)
    axes.set_xlim(0, 1.3 * limit)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
