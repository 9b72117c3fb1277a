"""The places where a worker keeps KV, and how the index tells them apart.

A hit may take its start from one tier and its rest from the next, so a tier's own chain says little. The index
therefore holds *views*, each the union of some tiers, and names a worker under another id for each.

    device      [a][b]
    host           [b][c][d]
    disk                    [e]
    View.DEVICE  a  b                 costs nothing
    View.HOST    a  b  c  d           c and d are loaded from host memory
    View.DISK    a  b  c  d  e        and e from the disk
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum, StrEnum


class Tier(StrEnum):
    """Fastest first."""

    DEVICE = "device"
    """Where the model runs, such as a GPU's memory."""
    HOST = "host"
    DISK = "disk"


@dataclass(frozen=True)
class TierSpace:
    """A tier that a worker has beside its device."""

    tier: Tier
    tokens: int = 0
    """How many it has room for. 0 if that is not known."""
    chunk_tokens: int = 0
    """If a hit in it ends only at a multiple of this, which spans several blocks."""


class View(IntEnum):
    """The first three are a tier with all faster ones."""

    DEVICE = 0
    HOST = 1
    DISK = 2
    OFFERED = 3
    """The tiers that peers may pull from, where those are none of the above."""


Views = dict[View, frozenset[Tier]]


def views_of(spaces: Collection[TierSpace], offered: Collection[Tier]) -> Views:
    present = {Tier.DEVICE, *(space.tier for space in spaces)}
    tiers = list(Tier)
    views = {View[tier.name]: frozenset(tiers[: at + 1]) & present for at, tier in enumerate(tiers) if tier in present}
    offered = frozenset(offered) & present
    if offered and offered not in views.values():
        views[View.OFFERED] = offered
    return views


def view_id(worker_id: bytes, view: View) -> bytes:
    """The id under which the index lists one view of a worker. `lua/sweep.lua` has the same rule."""
    return bytes([(worker_id[0] + 64 * view) % 256]) + worker_id[1:] if view else worker_id
