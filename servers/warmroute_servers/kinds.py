"""The kinds of outside server, by the name that a member has as its `engine`."""

from collections.abc import Callable, Mapping

from warmroute_servers.backend import Backend, IdRoute
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.backend import VllmBackend
from warmroute_servers.vllm.rendering import VLLM_ID_ROUTES

BACKENDS: dict[str, Callable[[Upstream], Backend]] = {"vllm": VllmBackend}

ID_ROUTES: dict[str, Mapping[str, tuple[IdRoute, ...]]] = {"vllm": VLLM_ID_ROUTES}
"""For each kind, and each path that is forwarded, the routes that give a request's token ids. The best comes first."""
