"""The few lines of vLLM's /metrics that the bridge uses."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from warmroute_proto.link.jobs import Gauges

_SETTINGS = "vllm:cache_config_info"
_USAGE = "vllm:kv_cache_usage_perc"
_PREEMPTIONS = "vllm:num_preemptions_total"
_PREFILL_TOKENS = "vllm:request_prefill_kv_computed_tokens_sum"
_PREFILL_SECONDS = "vllm:request_prefill_time_seconds_sum"

_TIMED_PREFILL_TOKENS = 1024
"""Before so many, the time is mostly that of warming up."""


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

    def gauges(self, cache_tokens: int) -> Gauges:
        tokens = self.values.get(_PREFILL_TOKENS, 0.0)
        seconds = self.values.get(_PREFILL_SECONDS, 0.0)
        speed = tokens / seconds if tokens >= _TIMED_PREFILL_TOKENS and seconds else 0.0
        pinned_tokens = round(self.values.get(_USAGE, 0.0) * cache_tokens)
        return Gauges(0, pinned_tokens, speed, preemptions=int(self.values.get(_PREEMPTIONS, 0)))

    def cache_tokens(self, ranks: int) -> int:
        """The cache's size, or 0 if unknown. vLLM sums its blocks over the ranks, but not its tokens."""
        blocks = (self._count("num_gpu_blocks") or 0) // ranks
        return self._count("kv_cache_size_tokens") or blocks * (self.block_tokens or 0)

    def _count(self, name: str) -> int | None:
        value = self.settings.get(name, "")
        return int(value) or None if value.isdecimal() else None


def parse_metrics(text: str) -> dict[int, RankMetrics]:
    """By data-parallel rank."""
    ranks: defaultdict[int, RankMetrics] = defaultdict(RankMetrics)
    for line in text.splitlines():
        if line.startswith((_SETTINGS, _USAGE, _PREEMPTIONS, _PREFILL_TOKENS, _PREFILL_SECONDS)):
            with suppress(ValueError):
                sample = _read_sample(line)
                rank = ranks[int(sample.labels.get("engine") or 0)]
                if sample.name == _SETTINGS:
                    rank.settings.update(sample.labels)
                elif 0 <= sample.value < math.inf:
                    rank.values[sample.name] = sample.value
    return dict(ranks)


@lru_cache(maxsize=1024)
def _read_sample(line: str) -> Sample:
    """The line of settings is long, and the same at every poll."""
    (sample,) = next(iter(text_string_to_metric_families(line))).samples
    return sample
