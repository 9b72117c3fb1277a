"""The programs of a row: four stand-in vLLM servers, and the routers in front of them. All listen on loopback."""

import asyncio
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property

from rig import HOST, NAME, StandIn, as_flags, kv_aware_flags, peer_flags, plan_stand_ins, running

from costs.callers import Caller
from costs.model import CONTEXT_TOKENS
from costs.texts import Texts
from tests.support.ports import free_port
from tests.support.waiting import until

SERVERS = 4
BLOCK_TOKENS = 16
_FREE_WORK = dict.fromkeys(("prefill_token_seconds", "prefill_pair_seconds", "decode_context_seconds"), 0)


@dataclass(frozen=True)
class Contender:
    name: str
    url: str
    pid: int
    """Its CPU time is that of this process and all below it. For `warmroute serve`, that includes Redis."""
    grpc_address: str = ""

    @property
    def is_ours(self) -> bool:
        return bool(self.grpc_address)


@dataclass(frozen=True)
class Settings:
    model: str
    texts: Texts
    rounds: int
    step_tokens: int
    """How much an agent's turn adds, on average."""
    serve_flags: tuple[str, ...]
    scale_out: bool
    """Whether the servers have `/render` routes. vllm-router then asks them for each chat's token ids."""
    cache_salt: str = ""
    """What warmroute gives the servers for the callers' key."""


class Stage:
    """Start the servers first. Rows that share a stage share its programs: nothing starts twice.

    All that was started ends with `stack`.
    """

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.settings = settings
        self.servers: list[StandIn] = plan_stand_ins(SERVERS)
        self._stack = stack
        self._has_servers = False
        self._ours: dict[tuple[str, ...], Contender] = {}
        self._peers: dict[str, Contender] = {}

    @cached_property
    def twin(self) -> "Stage":
        """Another, with servers of its own."""
        return Stage(self.settings, self._stack)

    async def start_servers(self, step_seconds: float, cache_tokens: int = 8 * CONTEXT_TOKENS) -> None:
        """A step takes the same time whatever it holds."""
        if self._has_servers:
            return
        flags = {"block_size": BLOCK_TOKENS, "kv_cache_tokens": cache_tokens, "step_seconds": step_seconds}
        commands = [server.command(self.settings.model, **flags, **_FREE_WORK) for server in self.servers]
        switches = ["--remember-text"] if self.settings.scale_out else ["--remember-text", "--no-scale-out"]
        await self._run([[*command, *switches] for command in commands], [each.url for each in self.servers])
        self._has_servers = True

    async def start_ours(self, *flags: str) -> Contender:
        if flags in self._ours:
            return self._ours[flags]
        http_port = free_port()
        grpc_port = free_port()
        url = f"http://{HOST}:{http_port}"
        command = [sys.executable, "-m", "warmroute", "serve", self.settings.model]
        command += [f"--vllm={server.url}" for server in self.servers]
        command += as_flags(host=HOST, http_port=http_port, grpc_port=grpc_port, served_model_name=NAME)
        (pid,) = await self._run([[*command, *self.settings.serve_flags, *flags]], [url])
        caller = self.caller(url)

        async def has_all_servers() -> bool:
            return len((await caller.get("/status"))["workers"]) == SERVERS

        await until(has_all_servers, seconds=60)
        self._ours[flags] = Contender(" ".join(["warmroute", *flags]), url, pid, f"{HOST}:{grpc_port}")
        return self._ours[flags]

    async def start_peer(self, policy: str) -> Contender:
        if policy in self._peers:
            return self._peers[policy]
        port = free_port()
        url = f"http://{HOST}:{port}"
        flags = kv_aware_flags(self.servers, BLOCK_TOKENS) if policy == "kv_aware" else ["--policy", policy]
        (pid,) = await self._run([["vllm-router", *flags, *peer_flags(self.servers, port, free_port())]], [url])
        self._peers[policy] = Contender(f"vllm-router {policy}", url, pid)
        return self._peers[policy]

    def caller(self, url: str) -> Caller:
        caller = Caller(url)
        self._stack.push_async_callback(caller.close)
        return caller

    async def _run(self, commands: list[list[str]], urls: list[str]) -> list[int]:
        return await asyncio.to_thread(self._stack.enter_context, running(commands, urls))
