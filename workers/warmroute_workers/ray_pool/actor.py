"""One worker as a Ray actor."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from dataclasses import replace

import ray
import uvloop

from warmroute_host.logs import configure_logs, exit_now, flush_logs
from warmroute_host.open_files import raise_file_limit
from warmroute_index.members import Member
from warmroute_proto.errors import StartError
from warmroute_workers.config import WorkerConfig
from warmroute_workers.worker import RunningWorker, run_worker

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 3.0


class WorkerActor:
    """Starts serving when it is made, so an actor that Ray restarts, on whichever node, joins again by itself."""

    def __init__(self, config: WorkerConfig, log_format: str) -> None:
        configure_logs(log_format, worker=config.name or "")
        raise_file_limit()
        self._config = replace(config, host=ray.util.get_node_ip_address())
        self._outcome: Future[Member | str] = Future()
        self._drain_seconds: Future[float] = Future()
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve()), daemon=True)
        self._thread.start()

    def host(self) -> str:
        """An answer shows that Ray has found the actor a place."""
        return self._config.host

    def outcome(self) -> Member | str:
        """Wait for the worker's record, or for the reason why it cannot start."""
        return self._outcome.result()

    def leave(self, drain_seconds: float) -> None:
        self._drain_seconds.set_result(drain_seconds)
        self._thread.join()
        flush_logs()

    async def _serve(self) -> None:
        try:
            async with run_worker(self._config) as worker:
                self._outcome.set_result(worker.member)
                await next(asyncio.as_completed([worker.watch(), self._drain_when_told(worker)]))
        except StartError as error:
            if not ray.get_runtime_context().was_current_actor_reconstructed:
                self._outcome.set_result(str(error))
                return
            logger.error("cannot start again on %s: %s", self._config.host, error)
            await asyncio.sleep(_RETRY_SECONDS)
            exit_now(1)
        except Exception:
            logger.exception("the worker crashed")
            exit_now(1)

    async def _drain_when_told(self, worker: RunningWorker) -> None:
        if seconds := await asyncio.wrap_future(self._drain_seconds):
            await worker.drain(seconds)
