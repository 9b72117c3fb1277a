"""warmroute sends each prompt to the LLM worker that already holds its KV cache.

The names below are the whole Python API. Modules, here and in the `warmroute_*` packages, are internal.
"""

from warmroute.client import AsyncClient, Client
from warmroute.client_requests import RequestError
from warmroute.prefixes import block_hashes, cache_hit_tokens

__all__ = ["AsyncClient", "Client", "RequestError", "block_hashes", "cache_hit_tokens"]
