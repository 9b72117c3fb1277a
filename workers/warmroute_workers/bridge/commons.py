"""What the bridges of one process share."""

import itertools

from warmroute_index.errors import IndexStoreError
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError
from warmroute_workers.bridge.config import BridgeConfig
from warmroute_workers.bridge.incumbents import Incumbents
from warmroute_workers.bridge.models import Models


class Commons:
    def __init__(self, config: BridgeConfig, models: Models) -> None:
        """Raises StartError."""
        try:
            self.store = IndexStore(config.redis_url, config.cluster)
        except IndexStoreError as error:
            raise StartError(str(error)) from None
        self.config = config
        self.models = models
        self.incumbents = Incumbents(config.redis_url, self.store)
        self.listed_urls: tuple[str, ...] = ()
        """Of all servers, whether or not they are up."""
        self._places: dict[tuple[str, int], int] = {}

    def take_port(self, url: str, rank: int) -> int:
        """Each rank of each server keeps the lowest port that was free, until `free_ports`. 0 stands for any."""
        if not self.config.port:
            return 0
        taken = set(self._places.values())
        lowest = next(place for place in itertools.count() if place not in taken)
        return self.config.port + self._places.setdefault((url, rank), lowest)

    def free_ports(self, url: str) -> None:
        self._places = {key: place for key, place in self._places.items() if key[0] != url}
