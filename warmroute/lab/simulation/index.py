"""The prefix index in memory, and the keys that a traced prompt has in it."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable

from warmroute.lab.simulation.clock import Clock
from warmroute.lab.trace import TracedRequest
from warmroute_index.events import BlockStored, CacheEvent
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.hit_rule import chain_hit_tokens
from warmroute_index.layout import Layout
from warmroute_index.tiers import Tier, View, view_id


def block_keys(request: TracedRequest, trace_block_tokens: int, block_tokens: int) -> list[bytes]:
    """A whole block is named by its place and by the trace's id for its last token."""
    last_tokens = range(block_tokens - 1, request.prompt_tokens, block_tokens)
    chain = array("Q", [request.prefixes[at // trace_block_tokens] << 24 | at for at in last_tokens]).tobytes()
    return [chain[at : at + KEY_BYTES] for at in range(0, len(chain), KEY_BYTES)]


class Index:
    def __init__(self, clock: Clock, lag_seconds: float, worker_ids: list[bytes]) -> None:
        self._clock, self._lag_seconds = clock, lag_seconds
        self._workers = len(worker_ids)
        self._view_ids = [view_id(worker_id, view) for view in (View.DEVICE, View.HOST) for worker_id in worker_ids]
        self._under_way: deque[tuple[float, int, list[CacheEvent]]] = deque()
        self._holders: dict[bytes, int] = {}  # One bit for each worker's device, and then one for each one's host.

    def publish(self, worker: int, events: list[CacheEvent]) -> None:
        self._under_way.append((self._clock.now + self._lag_seconds, 1 << worker, events))
        self._catch_up()

    def look_up(self, keys: list[bytes]) -> dict[bytes, int]:
        """For each view of each worker, how many of the keys it holds without a gap."""
        self._catch_up()
        units = dict.fromkeys(self._view_ids, len(keys))
        left = (1 << len(units)) - 1
        for position, key in enumerate(keys):
            holders = self._holders.get(key, 0)
            if gone := left & ~(holders | holders << self._workers):
                units |= {holder: position for bit, holder in enumerate(self._view_ids) if gone >> bit & 1}
                if not (left := left & ~gone):
                    break
        return units

    def _catch_up(self) -> None:
        holders = self._holders
        while self._under_way and self._under_way[0][0] <= self._clock.now:
            _, device_bit, events = self._under_way.popleft()
            for event in events:
                bit = device_bit if event.tier is Tier.DEVICE else device_bit << self._workers
                if isinstance(event, BlockStored):
                    key = event.digests[-1]
                    holders[key] = holders.get(key, 0) | bit
                elif rest := holders.pop(event.digest) & ~bit:
                    holders[event.digest] = rest


def pooled_hit_rate(prompts: Iterable[tuple[int, list[bytes]]], layout: Layout, blocks: int) -> float:
    """What one LRU cache of `blocks` would hit, given each prompt's length and keys, if requests took no time."""
    cache: OrderedDict[bytes, None] = OrderedDict()
    hit_tokens = prompt_tokens = 0
    for tokens, keys in prompts:
        units = next((position for position, key in enumerate(keys) if key not in cache), len(keys))
        hit_tokens += chain_hit_tokens(layout, tokens, units * layout.hash_unit_tokens)
        prompt_tokens += tokens
        for key in reversed(keys):
            cache[key] = None
            cache.move_to_end(key)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hit_tokens / prompt_tokens
