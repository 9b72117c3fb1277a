"""What a prompt would cost on a worker, in seconds of waiting for a first token: its own, and other prompts'.

The weights are ratios of times, so they hold on any hardware.
"""

from msgspec import Struct

from warmroute_proto.link.jobs import Load, Speeds
from warmroute_proto.replies import Price

_OUTPUT_WEIGHT = 1 / 16
"""A delay in mid-output is spread over hundreds of tokens, so it counts for less than one before the first."""

_MAX_EXPECTED_STEPS = 256
"""`max_tokens` is only a bound. Expect half of it, and no more than this."""

_EVICTION_WEIGHT = 0.75
"""The chance that an evicted token is wanted again, in a cache that turns over as fast as the others."""

_ROOM_WAIT = 2
"""A full worker prefills about half of the time, and frees room as fast as that fills it."""

_ROOM_WAIT_WITH_TIERS = 4
"""Such a worker prefills little, and frees room only as outputs end."""

_CROWDING_WEIGHT = 2
"""What a device evicts to a slower tier is not lost. But a conversation stays where it is computed, and its later turns
compete for that device."""

_COPY_WEIGHT = 24
"""A pulled prefix is then held twice. Where memory is short, that costs other conversations their hits many times.
A little regret is usual, so it counts by its square."""


class Demand(Struct, frozen=True):
    """What a prompt asks of any worker."""

    prompt_tokens: int
    max_tokens: int
    best_hit_tokens: int
    readers: int
    """How many prompts in flight read its longest match."""
    read_share: float
    """The share of all context in flight that those reads are."""
    best_match_tokens: int


class Supply(Struct, frozen=True):
    """What one worker has for that prompt."""

    hit_tokens: int
    seeded_tokens: int
    """Uncached tokens that later prompts will hit only if this one runs here. Their time is not lost."""
    load: Load
    queue_seconds: float
    lacking_tokens: float
    """The room that running sequences must free before the prompt can start."""
    empty_tokens: int
    """The part of the cache that holds nothing."""
    turnover: float
    regret: float
    """The share of the fleet's recent misses that more memory would have spared."""
    recent_use: float | None
    """The part of the device's cache that running sequences have lately read. None if it has no slower tier."""
    load_seconds: float
    """To bring the hit from its own slower tiers."""
    pulled_tokens: int = 0
    """The part of the hit that comes from a peer."""
    pull_seconds: float = 0.0


def price(demand: Demand, supply: Supply, speeds: Speeds, typical: Speeds) -> Price:
    """What falls on later prompts is priced at the `typical` speeds, since those may run anywhere."""
    tokens = demand.prompt_tokens
    hit_tokens = supply.hit_tokens
    load = supply.load
    own_seconds = speeds.prefill_seconds(hit_tokens, tokens)
    room_wait = _ROOM_WAIT if supply.recent_use is None else _ROOM_WAIT_WITH_TIERS
    queue = supply.queue_seconds + room_wait * supply.lacking_tokens * speeds.prefill_token_seconds

    # A copy of a prefix that many prompts are reading will serve as many again, and they share what it costs.
    shared_tokens = (demand.best_hit_tokens - hit_tokens) * (1 - 1 / max(1, demand.readers))
    lost_seconds = typical.prefill_seconds(hit_tokens + shared_tokens + supply.seeded_tokens, tokens)
    # Waiting in a queue delays this prompt alone. Its prefill also delays the next one, so that counts twice.
    prefill = own_seconds + lost_seconds

    # The readers of a hot prefix all come to one worker, so there the slower steps add up and count in full.
    steps = min(demand.max_tokens / 2, _MAX_EXPECTED_STEPS)
    output_seconds = steps * speeds.decode_seconds(load.sequences, load.context_tokens)
    decode = max(_OUTPUT_WEIGHT, demand.read_share) * output_seconds + _OUTPUT_WEIGHT * load.sequences * own_seconds

    eviction = _eviction_weight(demand, supply) * lost_seconds
    if supply.pulled_tokens:
        copy_seconds = typical.prefill_seconds(hit_tokens - supply.pulled_tokens, hit_tokens)
        eviction += _COPY_WEIGHT * supply.regret**2 * copy_seconds / max(1, demand.readers)

    loading = supply.load_seconds + supply.pull_seconds
    return Price(queue + prefill + decode + eviction + loading, queue, prefill, decode, eviction, loading)


def _eviction_weight(demand: Demand, supply: Supply) -> float:
    if supply.recent_use is not None:
        return _CROWDING_WEIGHT * supply.recent_use
    # The faster a cache turns over, the younger is what it evicts, and the likelier to be computed again.
    new_tokens = max(1, demand.prompt_tokens - supply.hit_tokens)
    evicting_share = 1 - max(0, supply.empty_tokens - supply.load.prefill_tokens) / new_tokens
    return max(0.0, evicting_share) * _EVICTION_WEIGHT * supply.turnover
