"""Routers, simulated workers and Redis as real processes on fixed ports, for tests that stop and start them."""

import asyncio
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.commands import WARMROUTE, Command
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.waiting import until
from warmroute import AsyncClient, RequestError
from warmroute_index.members import WORKER_ID_BYTES
from warmroute_index.store import IndexStore
from warmroute_index.tiers import View, view_id

CLUSTER, API_KEY, SECRET = "faults", "test-key", "test-secret"
ENV = {"WARMROUTE_CLUSTER": CLUSTER, "WARMROUTE_CLUSTER_SECRET": SECRET, "WARMROUTE_API_KEY": API_KEY}


class Part:
    """A command that can be started again."""

    def __init__(self, *arguments, program=(WARMROUTE,), ready="Serving"):
        self.arguments = list(arguments)
        self._program = program
        self._ready = ready
        self.command = None

    async def start(self):
        """Starts it again if it fails, as a supervisor would while Redis is away."""
        while True:
            self.close()
            self.command = command = Command(*self.arguments, program=self._program, env=ENV)
            await until(lambda c=command: self._ready in c.stdout or c.process.poll() is not None, seconds=90)
            if command.process.poll() is None:
                return
            assert "Redis" in command.stderr, command.stderr

    def signal(self, number):
        self.command.process.send_signal(number)

    async def end(self, number):
        self.signal(number)
        await until(lambda: self.command.process.poll() is not None, seconds=90)
        assert number == signal.SIGKILL or self.command.process.returncode == 0, self.command.stderr

    def close(self):
        if command := self.command:
            errors, self.command = command.stderr, None
            command.process.kill()
            command.__exit__()
            assert "Traceback" not in errors, errors


class ProcessCluster:
    def __init__(self, model, routers=2, workers=4, cache_tokens=4096):
        self.redis = RedisProcess()
        common = (model, "--redis", self.redis.url)
        self.ports = [(free_port(), free_port()) for _ in range(routers)]
        self.routers = [Part("router", *common, "--grpc-port", grpc, "--http-port", http) for grpc, http in self.ports]
        self._stack = ExitStack()
        self.disk_cache = Path(self._stack.enter_context(TemporaryDirectory()))
        engine = ("--simulated", "--kv-cache-tokens", cache_tokens)
        tiers = ("--host-cache-gib", 0.25, "--disk-cache", self.disk_cache, "--disk-cache-gib", 1)
        self.workers = [
            Part("worker", *common, *engine, *tiers, "--name", f"w{n}", "--port", free_port()) for n in range(workers)
        ]

    async def __aenter__(self):
        self._stack.enter_context(self.redis)
        self.clients = [AsyncClient(f"127.0.0.1:{grpc}", api_key=API_KEY) for grpc, _ in self.ports]
        for part in (*self.routers, *self.workers):
            self._stack.callback(part.close)
        try:
            await asyncio.gather(*(part.start() for part in (*self.routers, *self.workers)))
            await self.until_whole()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(client.close() for client in self.clients))
        self._stack.close()

    async def until_whole(self):
        async def is_whole():
            await asyncio.sleep(0.05)
            try:
                return all([len((await client.status()).workers) == len(self.workers) for client in self.clients])
            except RequestError:
                return False

        await until(is_whole, seconds=60)

    async def until_settled(self):
        """No load, no pinned block, and in the index exactly as many blocks as each device holds, and no others.

        The index lists tiers as unions, whose sizes no status tells. Each must be within its tiers' total.
        """
        store = IndexStore(self.redis.url, CLUSTER)

        async def is_settled():
            await asyncio.sleep(0.2)
            views = [(await client.status()).workers for client in self.clients]
            if any(w.in_flight or w.queued_prefill_tokens or w.kv_pinned_tokens for view in views for w in view):
                return False
            members = await store.roster()
            names = {
                view_id(key, view): (member.name, view) for key, member in members.items() for view in member.views
            }
            indexed = Counter(
                names.get(holders[at : at + WORKER_ID_BYTES], "retired")
                for key, holders in self.redis.client.hscan_iter(store.keys[0], count=10_000)
                if key != b"epoch"
                for at in range(0, len(holders), WORKER_ID_BYTES)
            )
            return "retired" not in indexed and all(_is_indexed(worker, indexed) for view in views for worker in view)

        try:
            await until(is_settled, seconds=60)
        finally:
            await store.close()


def _is_indexed(worker, indexed):
    blocks = {tier.name: (tier.used_tokens or 0) // worker.block_size for tier in worker.tiers}
    device, host, disk = (indexed[worker.name, view] for view in (View.DEVICE, View.HOST, View.DISK))
    is_exact = device == worker.kv_used_tokens // worker.block_size
    return is_exact and device <= host <= device + blocks["host"] and host <= disk <= host + blocks["disk"]
