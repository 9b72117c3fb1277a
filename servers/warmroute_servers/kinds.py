"""The kinds of outside server. A new kind is a folder with a `Backend`, and an entry here."""

from collections.abc import Iterable

from warmroute_index.members import Member
from warmroute_servers.backend import Backend, Traits
from warmroute_servers.openai.backend import OpenAiBackend
from warmroute_servers.questions import list_models
from warmroute_servers.sglang.backend import SglangBackend
from warmroute_servers.upstream import Upstream
from warmroute_servers.vllm.backend import VllmBackend

KINDS = (SglangBackend, VllmBackend, OpenAiBackend)
"""A server is of the first kind that recognizes it."""

BACKENDS = {kind.traits.engine: kind for kind in KINDS}


async def find_backend(upstream: Upstream) -> Backend:
    """Ask a server what it is. Raises ServerLostError, UpstreamError and ValueError."""
    owner = (await list_models(upstream)).bases[0].owned_by
    for kind in KINDS:
        backend = kind(upstream)
        if await backend.recognizes(owner):
            return backend
    raise ValueError("it is of no known kind")


def traits_among(members: Iterable[Member]) -> list[Traits]:
    """Of each kind of outside server that is among these workers."""
    engines = {member.engine for member in members}
    return [kind.traits for kind in KINDS if kind.traits.engine in engines]
