"""The few lines of vLLM's /metrics that warmroute uses."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from warmroute_index.tiers import Tier
from warmroute_servers.backend import Reading, Totals

_SETTINGS = "vllm:cache_config_info"
_USAGE = "vllm:kv_cache_usage_perc"
_PREEMPTIONS = "vllm:num_preemptions_total"
_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_AWAKE = "vllm:engine_sleep_state"
_CACHED = "vllm:prompt_tokens_cached_by_source_total"
_READ_SECONDS = "vllm:kv_offload_tiering_read_time_total"
_HOST_USAGE = "vllm:kv_offload_cpu_cache_usage_perc"
_TIER_JOBS = "vllm:kv_offload_tiering_active_promotion_jobs"
_NIXL_FAILURES = "vllm:nixl_num_failed_transfers_total"
_TIER_TYPES = {"fs": "storage", "obj": "storage"}
_TOTALS = (
    "vllm:request_prefill_time_seconds_count",
    "vllm:request_prompt_tokens_sum",
    "vllm:request_prefill_kv_computed_tokens_sum",
    "vllm:request_prefill_time_seconds_sum",
    "vllm:inter_token_latency_seconds_count",
    "vllm:inter_token_latency_seconds_sum",
    f"{_CACHED}:host",
    f"{_CACHED}:disk",
    f"{_CACHED}:p2p",
    "vllm:kv_offload_load_time_total",
    f"{_READ_SECONDS}:storage",
)
"""In the order of `Totals`. A value that has a source, a reason or a tier is kept under its name and that."""
_USED = (_SETTINGS, _USAGE, _PREEMPTIONS, _RUNNING, _WAITING, _AWAKE, *_TOTALS)
_USED_OF_TIERS = (_CACHED, _READ_SECONDS, _HOST_USAGE, _TIER_JOBS, _NIXL_FAILURES)
_USED_LINE = re.compile(rf"\n((?:{'|'.join(_USED + _USED_OF_TIERS)})[^\r\n]*)")


@dataclass(frozen=True)
class RankMetrics:
    settings: dict[str, str] = field(default_factory=dict)
    values: dict[str, float] = field(default_factory=dict)

    @property
    def block_tokens(self) -> int | None:
        return self._count("block_size")

    @property
    def hash_unit_tokens(self) -> int | None:
        unit = self._count("prefix_match_unit")
        return unit if unit and self.block_tokens and not self.block_tokens % unit else None

    @property
    def prefix_caching(self) -> bool:
        return self.settings.get("enable_prefix_caching") != "False"

    @property
    def tiers(self) -> frozenset[Tier]:
        shown = {Tier.HOST: _HOST_USAGE, Tier.DISK: f"{_TIER_JOBS}:storage"}
        return frozenset(tier for tier, name in shown.items() if name in self.values)

    @property
    def has_p2p_tier(self) -> bool:
        return f"{_TIER_JOBS}:p2p" in self.values

    @property
    def has_nixl(self) -> bool:
        return _NIXL_FAILURES in self.values

    @property
    def kv_token_bytes(self) -> int:
        """0 unless the cache's size was given in bytes."""
        tokens = self._count("kv_cache_size_tokens")
        return (self._count("kv_cache_memory_bytes") or 0) // tokens if tokens else 0

    @property
    def reading(self) -> Reading:
        values = self.values
        return Reading(
            Totals(*(values.get(name, 0.0) for name in _TOTALS)),
            pinned_share=values.get(_USAGE, 0.0),
            preemptions=int(values.get(_PREEMPTIONS, 0)),
            running=int(values.get(_RUNNING, 0)),
            waiting=int(values[_WAITING]) if _WAITING in values else None,
            is_asleep=values.get(_AWAKE) == 0,
            deferred=int(values.get(f"{_WAITING}_by_reason:deferred", 0)),
        )

    def cache_tokens(self, ranks: int) -> int:
        """The cache's size, or 0 if unknown. vLLM sums its blocks over the ranks, but not its tokens."""
        blocks = (self._count("num_gpu_blocks") or 0) // ranks
        return self._count("kv_cache_size_tokens") or blocks * (self.block_tokens or 0)

    def _count(self, name: str) -> int | None:
        value = self.settings.get(name, "")
        return int(value) or None if value.isdecimal() else None


class _Series(NamedTuple):
    rank: int
    key: str
    """Empty if its values are of no use."""
    labels: dict[str, str]


def parse_metrics(text: str) -> dict[int, RankMetrics]:
    """By data-parallel rank."""
    ranks: defaultdict[int, RankMetrics] = defaultdict(RankMetrics)
    for line in _USED_LINE.findall(f"\n{text}"):
        with suppress(ValueError):
            series, value = _split_line(line)
            rank = ranks[series.rank]
            if series.key == _SETTINGS:
                rank.settings.update(series.labels)
            elif 0 <= value < math.inf and series.key:
                rank.values[series.key] = value
    return dict(ranks)


def _key_of(sample: Sample) -> str:
    """A tier's label is its place and its type, as in "1:fs"."""
    labels = sample.labels
    kind = labels.get("source") or labels.get("reason") or labels.get("tier", "").rpartition(":")[2]
    return f"{sample.name}:{_TIER_TYPES.get(kind, kind)}" if kind else sample.name


def _split_line(line: str) -> tuple[_Series, float]:
    """A timestamp may follow the value."""
    value_at = line.rfind("}") + 1 or line.index(" ")
    value, *_ = line[value_at:].split()
    return _read_series(line[:value_at]), float(value)


@lru_cache(maxsize=16_384)
def _read_series(text: str) -> _Series:
    """Only values change from poll to poll, and the library is slow to read labels."""
    (sample,) = next(iter(text_string_to_metric_families(f"{text} 0"))).samples
    is_used = sample.labels.get("sleep_state", "awake") == "awake"
    key = sample.name if sample.name == _SETTINGS else _key_of(sample) if is_used else ""
    return _Series(int(sample.labels.get("engine") or 0), key, sample.labels)
