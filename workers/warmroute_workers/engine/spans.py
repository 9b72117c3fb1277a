"""What every way of computing attention is told about a step, and what it must offer."""

from typing import NamedTuple, Protocol

from torch import Tensor

from warmroute_workers.cache.pool import Block
from warmroute_workers.engine.pages import KvPlace, KvShape


class Span(NamedTuple):
    """The positions from `start` up to `end` of one sequence."""

    block_tables: list[list[Block]]
    start: int
    end: int


class View(NamedTuple):
    """The shape of a layer, and all that sets which slots its queries see. Layers with equal views share a plan."""

    group: int
    kv_shape: KvShape
    heads_per_kv_head: int
    window: int | None
    has_sinks: bool
    shift: int
    """The KV of a position lies this many slots after that position's own."""

    def first_seen(self, position: int) -> int:
        return max(0, position - self.window + 1) if self.window else 0


class Plan(Protocol):
    """The indices that one step needs for one view."""

    def write(self, place: KvPlace, key_value: Tensor) -> None:
        """Put the step's own KV into its slots. It is [token, key or value, head, dimension]."""

    def attend(self, place: KvPlace, query: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        """`query` and the result are [token, head, dimension]. The step's own KV must be in its slots."""
