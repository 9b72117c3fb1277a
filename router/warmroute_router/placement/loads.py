"""How long it takes a worker to bring KV onto its device, from its own tiers or from a peer.

Rules:

- A speed is learnt from the worker's own timings. If it has none, a prompt's first token tells: what the router
  cannot put down to the queue or the prefill was the load.
- A worker that has not been timed of late is priced like those that have. If none has, the guess is hopeful, since
  only a load that is tried can be timed. But a link may be very slow, and a caller waits for the trial. So until then
  pulls go one at a time, and the hope covers only a short one.
"""

import math
import statistics
from collections import deque
from collections.abc import Collection, Iterable
from enum import StrEnum

from warmroute_proto.link.jobs import Speeds, TierGauges


class Source(StrEnum):
    HOST = "host"
    DISK = "disk"
    PEER = "peer"


_GUESSED_BYTES_PER_SECOND = {Source.HOST: 50e9, Source.DISK: 7e9, Source.PEER: 12e9}
"""PCIe 5, one NVMe drive, and 100G RDMA."""

_GUESSED_BYTES_PER_PREFILL_SECOND = 2**17 / Speeds().prefill_token_seconds
"""For a worker that does not say how large its KV is: the rate at which an 8B model makes it on an H100."""

_TRIAL_TOKENS = 8192
_WARY_BYTES_PER_SECOND = 1.25e9
"""10G Ethernet. What a pull has beyond the tokens of a trial is guessed to move this slowly."""

_KEPT_TIMINGS = 16
_FADE_SECONDS = 600.0
"""A link that was found too slow to use is tried again after this long."""


class LoadMeter:
    """Of one source of one worker."""

    def __init__(self) -> None:
        self.is_self_timed = False
        self._timings: deque[tuple[int, float]] = deque(maxlen=_KEPT_TIMINGS)
        self._timed_at = -math.inf
        self._tokens = 0
        self._seconds = 0.0

    def follow(self, gauges: TierGauges, now: float) -> None:
        tokens = gauges.loaded_tokens - self._tokens
        seconds = gauges.load_seconds - self._seconds
        if seconds:  # Else the time of these tokens may come with a later report.
            self._tokens = gauges.loaded_tokens
            self._seconds = gauges.load_seconds
        if seconds > 0 and tokens >= 0:
            self.is_self_timed = tokens > 0  # A source that only stalls has no speed, so first tokens must tell.
            self.add(tokens, seconds, now)

    def add(self, tokens: int, seconds: float, now: float) -> None:
        if now - self._timed_at > _FADE_SECONDS:
            self._timings.clear()
        self._timings.append((tokens, seconds))
        self._timed_at = now

    def token_seconds(self, now: float) -> float | None:
        """None if it has not been timed of late."""
        if now - self._timed_at > _FADE_SECONDS:
            return None
        tokens, seconds = map(sum, zip(*self._timings, strict=True))
        return max(0.0, seconds / tokens) if tokens else None


class Loader:
    """What a router knows of one worker's loads."""

    def __init__(self) -> None:
        self.meters = {source: LoadMeter() for source in Source}
        self.token_seconds: dict[Source, float] = {}
        """As measured here, or else on the other workers."""
        self.ordered_tokens = dict.fromkeys(Source, 0)
        """By this router's prompts that have no first token yet."""
        self.serving_tokens = 0
        """What those pull from this worker."""
        self.met_peers: set[str] = set()
        """The addresses of the outside servers that it has fetched KV from."""

    @property
    def is_trying_link(self) -> bool:
        return self.ordered_tokens[Source.PEER] > 0 and Source.PEER not in self.token_seconds

    def follow(self, tiers: Iterable[TierGauges], now: float) -> None:
        for gauges in tiers:
            if gauges.source in self.meters:
                self.meters[Source(gauges.source)].follow(gauges, now)

    def seconds(self, source: Source, tokens: float, token_bytes: int, speeds: Speeds) -> float:
        if source in self.token_seconds:
            return tokens * self.token_seconds[source]
        guessed_bytes = token_bytes or speeds.prefill_token_seconds * _GUESSED_BYTES_PER_PREFILL_SECOND
        hopeful_tokens = min(tokens, _TRIAL_TOKENS) if source is Source.PEER else tokens
        hopeful_seconds = hopeful_tokens * guessed_bytes / _GUESSED_BYTES_PER_SECOND[source]
        return hopeful_seconds + (tokens - hopeful_tokens) * guessed_bytes / _WARY_BYTES_PER_SECOND


def settle_load_speeds(loaders: Collection[Loader], now: float) -> None:
    for source in Source:
        own = {loader: loader.meters[source].token_seconds(now) for loader in loaders}
        timed = [seconds for seconds in own.values() if seconds is not None]
        typical = statistics.median(timed) if timed else None
        for loader, seconds in own.items():
            if typical is None:
                loader.token_seconds.pop(source, None)
            else:
                loader.token_seconds[source] = typical if seconds is None else seconds
