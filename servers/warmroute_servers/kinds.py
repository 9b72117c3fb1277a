"""The kinds of outside server, by the name that a member has as its `engine`."""

from collections.abc import Callable

from warmroute_servers.backend import Backend
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.backend import VllmBackend

BACKENDS: dict[str, Callable[[Upstream], Backend]] = {"vllm": VllmBackend}
