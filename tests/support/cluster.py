"""Routers and workers in the test's own event loop, talking over real sockets and Redis."""

import threading
from contextlib import AsyncExitStack
from dataclasses import dataclass

from tests.support.waiting import until
from warmroute import AsyncClient
from warmroute_proto.link.jobs import Load, Speeds
from warmroute_router.config import RouterConfig
from warmroute_router.server import RunningRouter, run_router
from warmroute_workers.config import EngineConfig, WorkerConfig
from warmroute_workers.core.engine_core import EngineCore
from warmroute_workers.loading import load_engine
from warmroute_workers.worker import RunningWorker, run_worker

QUICK = Speeds(step_seconds=2e-4, prefill_token_seconds=1e-7, prefill_pair_seconds=0, decode_context_seconds=0)
GREEDY = {"temperature": 0, "ignore_eos": True}


class Gate:
    """Holds up a runner's steps, and counts them."""

    def __init__(self, runner):
        self.steps = 0
        self.is_blocking = False
        self._closes_at = None
        self._open = threading.Event()
        self._open.set()
        self._run, runner.run = runner.run, self._gated_run

    def close(self):
        self._open.clear()

    def close_after(self, steps):
        self._closes_at = self.steps + steps

    def open(self):
        self._closes_at = None
        self._open.set()

    def _gated_run(self, chunks):
        if self.steps == self._closes_at:
            self.close()
        self.is_blocking = not self._open.is_set()
        self._open.wait()
        self.is_blocking = False
        self.steps += 1
        return self._run(chunks)


@dataclass
class Worker:
    running: RunningWorker
    core: EngineCore
    gate: Gate
    stack: AsyncExitStack

    @property
    def member(self):
        return self.running.member

    @property
    def is_idle(self):
        return self.core.is_idle and self.core.cache.pool.pinned_pages == 0

    async def until_commands_wait(self):
        """Behind a closed gate, wait until a router's command has reached the engine's thread."""
        await until(lambda: not self.running.service.engine._inbox.empty())

    async def stop(self):
        self.gate.open()
        await self.stack.aclose()


@dataclass
class Router:
    running: RunningRouter
    client: AsyncClient
    stack: AsyncExitStack

    @property
    def workers(self):
        return {worker.name: worker for worker in self.running.router.status().workers if worker.state != "draining"}

    @property
    def waiting_prompts(self):
        return self.running.router.status().waiting_prompts

    @property
    def is_idle(self):
        states = self.running.router.model.fleet.links
        return not self.waiting_prompts and all(state.load == Load() and not state.sent_keys for state in states)

    async def stop(self):
        await self.stack.aclose()


class Cluster:
    def __init__(self, redis, model):
        self.redis = redis
        self.model = model
        self.routers = []
        self.workers = {}

    async def start(self, workers, **engine):
        """Add workers named worker-0 and so on, and a router. Returns its client."""
        for number in range(workers):
            await self.add_worker(f"worker-{number}", **engine)
        return (await self.add_router()).client

    async def add_worker(
        self, name, *, port=0, cluster="test", secret="", certificate=None, adjust=lambda core: None, **engine
    ):
        settings = {"model": self.model, "simulated": True, "speeds": QUICK, "cache_tokens": 65536, **engine}
        loaded = {}

        def load(config):
            result = load_engine(config)
            adjust(result.core)
            loaded.update(core=result.core, gate=Gate(result.core.runner))
            return result

        stack = AsyncExitStack()
        config = WorkerConfig(
            EngineConfig(**settings),
            self.redis.url,
            cluster,
            name,
            port=port,
            cluster_secret=secret,
            certificate=certificate,
        )
        running = await stack.enter_async_context(run_worker(config, load=load))
        self.workers[name] = Worker(running, stack=stack, **loaded)
        if cluster == "test":
            await until(lambda: all(name in router.workers for router in self.routers))
        return self.workers[name]

    async def add_router(self, *, policy="warm", cluster="test", model=None, **settings):
        stack = AsyncExitStack()
        config = RouterConfig(
            model or self.model, ("toy", "alias"), self.redis.url, cluster, policy, "127.0.0.1", 0, 0, **settings
        )
        running = await stack.enter_async_context(run_router(config))
        client = await stack.enter_async_context(AsyncClient(running.grpc_address))
        self.routers.append(Router(running, client, stack))
        return self.routers[-1]

    async def until_idle(self):
        await until(lambda: all(part.is_idle for part in (*self.routers, *self.workers.values())))

    async def close(self):
        self.redis.resume()
        for part in (*self.routers, *self.workers.values()):
            await part.stop()


def prompt(label, tokens):
    """Token ids that share no block with those of another label."""
    return [10 + label, *(300 + at % 1500 for at in range(tokens - 1))]


async def collect(stream):
    """Join a stream's pieces. Returns each choice as (token ids, text, finish reason), and the usage."""
    choices, usage = {}, None
    async for chunk in stream:
        assert usage is None, "usage must come last"
        usage = chunk.usage
        for piece in chunk.choices:
            token_ids, text, finish_reason = choices.get(piece.index, ([], "", None))
            assert finish_reason is None, "a choice went on after its finish reason"
            choices[piece.index] = (token_ids + piece.token_ids, text + piece.text, piece.finish_reason)
    return [choices[index] for index in sorted(choices)], usage


async def call(client, prompts, *, streamed, **options):
    if streamed:
        return await collect(client.stream(prompts, **options))
    generation = await client.generate(prompts, **options)
    return [(c.token_ids, c.text, c.finish_reason) for c in generation.choices], generation.usage
