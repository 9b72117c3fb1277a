"""What `serve` and `worker` share for outside servers: their list, and how it follows the config file."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from warmroute.cli.vllm_flags import ServerFlags
from warmroute_host.server_urls import DNS_PREFIX
from warmroute_host.settings import Settings
from warmroute_servers.sources import ListedServers
from warmroute_workers.bridge.config import BridgeConfig

if TYPE_CHECKING:
    from warmroute_workers.bridge.supervisor import Supervisor


class Mirrors:
    def __init__(self, given: dict[str, Any]) -> None:
        self._flags = ServerFlags(given)
        self._config_file = given["config"]
        self.first_list = self._flags.list_with(self._config_file.settings)
        self.source = ListedServers(self.first_list)

    def complete(self, config: BridgeConfig) -> BridgeConfig:
        has_names = any(server.url.startswith(DNS_PREFIX) for server in self.first_list)
        tokenizers = _tokenizers_in(self._config_file.settings)
        return replace(config, tokenizers=tokenizers, waits_for_servers=has_names or bool(self._config_file.path))

    async def take_settings(self, supervisor: "Supervisor", settings: Settings) -> None:
        self.source.relist(self._flags.list_with(settings))
        await supervisor.models.take_tokenizers(_tokenizers_in(settings))


def _tokenizers_in(settings: Settings) -> dict[str, str]:
    return {name: entry.tokenizer for name, entry in settings.models.items() if entry.tokenizer}
