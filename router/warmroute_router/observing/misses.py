"""The reasons for which a prompt misses the cache, and what to tell an operator of each."""

from enum import StrEnum
from typing import NamedTuple


class MissReason(StrEnum):
    NEW = "new"
    CHANGED = "changed"
    EVICTED = "evicted"
    BUSY = "busy"
    WORKER_LOST = "worker_lost"
    INDEX_DOWN = "index_down"
    UNKNOWN = "unknown"


class Miss(NamedTuple):
    reason: MissReason
    lost_tokens: int = 0
    """Those that had been sent before, and ran again. For a change it is an estimate."""
    lost_seconds: float = 0.0
    block: int | None = None
    """The first that differs from the prompt before, counting from 0."""
    message: str | None = None
    """The first part of a chat that does, such as `messages[0]` or `tools`."""


CAUSES = {
    MissReason.NEW: "The rest had not been sent before with this key, salt and adapter, or was too short to cache",
    MissReason.CHANGED: "It differs from an earlier prompt",
    MissReason.EVICTED: "Its blocks had been evicted",
    MissReason.BUSY: "The worker that held its blocks was busy, so it ran on another",
    MissReason.WORKER_LOST: "The worker that held its blocks had gone, restarted or fallen ill",
    MissReason.INDEX_DOWN: "Redis did not say which worker held its blocks",
    MissReason.UNKNOWN: "This router cannot tell why",
}

ADVICE = {
    MissReason.NEW: "Nothing is wrong. Put the text that prompts share first.",
    MissReason.CHANGED: "Move what varies, such as a clock, to the end of the prompt, and keep tools in one order.",
    MissReason.EVICTED: "Add cache: more workers, or a tier in host memory or on a disk.",
    MissReason.BUSY: "Add workers, or let them pull blocks from each other.",
    MissReason.WORKER_LOST: "Read the workers' logs. A cache on a disk outlasts a restart.",
    MissReason.INDEX_DOWN: "Check Redis.",
    MissReason.UNKNOWN: "Send a conversation's turns to one router, and have servers report their cached tokens.",
}
