"""The hashes of the prompts that this router has served, in bounded memory. A conversation's turns share one entry."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass
from operator import attrgetter
from weakref import ReferenceType

from warmroute_index.hashing import KEY_BYTES
from warmroute_router.placement.sent_chains import common_units
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Parts

MAX_BYTES = 2**25
"""About 1,000 conversations of 50,000 tokens, or 15,000 short ones."""

_ENTRY_BYTES = 1800
_PART_BYTES = 44


@dataclass(slots=True, eq=False)
class Earlier:
    chain: bytes
    tokens: int
    parts: Parts | None
    worker: ReferenceType[WorkerState]
    ended_at: float
    samples: list[int]
    sampled_tokens: int
    """The length of the turn that `samples` are from."""

    @property
    def size_bytes(self) -> int:
        return _ENTRY_BYTES + len(self.chain) + (_PART_BYTES * len(self.parts.messages) if self.parts else 0)


class TenantMemory:
    def __init__(self) -> None:
        self.size_bytes = 0
        self.has_forgotten = False
        self.by_sample: dict[int, Earlier] = {}
        """The latest that has each."""
        self._chains: list[bytes] = []  # Sorted, so that the one which shares most with a new chain is its neighbour.
        self._by_age: OrderedDict[bytes, Earlier] = OrderedDict()

    def find_closest(self, chain: bytes) -> tuple[Earlier | None, int]:
        """With the number of units that the two share. None if none shares any."""
        at = bisect_left(self._chains, chain)
        closest = None
        most_units = 0
        for neighbour in self._chains[max(0, at - 1) : at + 1]:
            units = len(neighbour) // KEY_BYTES if chain.startswith(neighbour) else common_units(neighbour, chain)
            if units > most_units:
                closest = neighbour
                most_units = units
        return self._by_age[closest] if closest else None, most_units

    def add(self, earlier: Earlier) -> None:
        """Its chain must be new here."""
        self._chains.insert(bisect_left(self._chains, earlier.chain), earlier.chain)
        self._by_age[earlier.chain] = earlier
        self.by_sample.update(dict.fromkeys(earlier.samples, earlier))
        self.size_bytes += earlier.size_bytes

    def remove(self, earlier: Earlier) -> None:
        del self._chains[bisect_left(self._chains, earlier.chain)]
        del self._by_age[earlier.chain]
        for sample in earlier.samples:
            if self.by_sample.get(sample) is earlier:
                del self.by_sample[sample]
        self.size_bytes -= earlier.size_bytes

    def forget_oldest(self) -> None:
        self.remove(next(iter(self._by_age.values())))
        self.has_forgotten = True


class Memory:
    """When it is full, the tenant that has the most of it forgets."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._tenants: dict[str, TenantMemory] = {}

    def of(self, tenant_name: str) -> TenantMemory:
        return self._tenants.get(tenant_name) or self._tenants.setdefault(tenant_name, TenantMemory())

    def add(self, tenant: TenantMemory, earlier: Earlier, replaced: Earlier | None) -> None:
        self.size_bytes -= tenant.size_bytes
        if replaced:
            tenant.remove(replaced)
        tenant.add(earlier)
        self.size_bytes += tenant.size_bytes
        while self.size_bytes > MAX_BYTES:
            if tenant.size_bytes * len(self._tenants) < self.size_bytes:
                tenant = max(self._tenants.values(), key=attrgetter("size_bytes"))
            self.size_bytes -= tenant.size_bytes
            tenant.forget_oldest()
            self.size_bytes += tenant.size_bytes
