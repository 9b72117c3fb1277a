"""One data-parallel rank of the stand-in: an engine, stepped for as long as it has work, and its events."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from msgspec.structs import replace

from warmroute.lab.stand_in.ailments import Condition
from warmroute.lab.stand_in.events import EventSockets, Origin, word_events
from warmroute.lab.stand_in.tally import Tally
from warmroute_index.hashing import packed_encoding
from warmroute_proto.link.jobs import Submit, Update
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.core.engine_core import EngineCore
from warmroute_workers.progress import Outgoing

_OWNER = 0


class Rank:
    def __init__(self, number: int, core: EngineCore, sockets: EventSockets | None, condition: Condition) -> None:
        self.number, self.core, self.sockets = number, core, sockets
        self.gauges = core.take_progress().gauges
        self.jobs: dict[int, asyncio.Queue[Outgoing]] = {}
        self.tally = Tally()
        self._condition = condition
        self._job_ids = itertools.count()
        self._commands: list[Callable[[], None]] = []
        self._commanded = asyncio.Event()
        self._salts = {-1: ""}  # By job, for the engine's own warm-up and what it has not let go of.
        self._origins: dict[Sequence, Origin] = {}  # Of the sequences that hold blocks.
        self._adapter_names = {adapter.digest: adapter.name for adapter in core.adapters}
        self._run_chunks, core.runner.run = core.runner.run, self._watch_and_run  # type: ignore[method-assign]

    @contextmanager
    def job(self, submit: Submit) -> Iterator[AsyncIterator[Update]]:
        """Leaving the block aborts the job. Its updates raise ServingError."""
        job_id = next(self._job_ids)
        queue = self.jobs[job_id] = asyncio.Queue()
        self._salts[job_id] = submit.cache_key

        async def updates() -> AsyncIterator[Update]:
            while True:
                _, update, ends_job = await queue.get()
                if update.error:
                    raise update.error
                yield update
                if ends_job:
                    return

        def abort() -> None:
            self.core.cancel(_OWNER, job_id)
            del self._salts[job_id]

        self._command(lambda: self.core.submit(_OWNER, replace(submit, job_id=job_id)))
        try:
            yield updates()
        finally:
            del self.jobs[job_id]
            self._command(abort)

    async def run_forever(self) -> NoReturn:
        while True:
            if self.core.is_idle:
                await self._commanded.wait()
            await self._condition.may_step.wait()
            self._commanded.clear()
            commands, self._commands = self._commands, []
            for command in commands:
                command()
            if not self.core.is_idle:
                await asyncio.to_thread(self.core.step)
            progress = self.core.take_progress()
            self.gauges = progress.gauges
            if self.sockets and progress.events:
                events = word_events(progress.events, self.core.cache.layout, self._origins)
                await self.sockets.publish(events, self.number)
            self._origins = {sequence: origin for sequence, origin in self._origins.items() if sequence.block_tables}
            self.tally.keep_only(self._origins)
            for item in progress.outgoing:
                if queue := self.jobs.get(item.update.job_id):
                    queue.put_nowait(item)

    def _command(self, command: Callable[[], None]) -> None:
        """Only between steps may the engine be touched."""
        self._commands.append(command)
        self._commanded.set()

    def _watch_and_run(self, chunks: list[Chunk]) -> list[list[int]]:
        """Note who runs, since vLLM's events carry tokens and salts, and ours do not."""
        for chunk in chunks:
            if chunk.sequence not in self._origins:
                self._origins[chunk.sequence] = self._find_origin(chunk.sequence)
        began_at = time.monotonic()
        tokens = self._run_chunks(chunks)
        if (slowdown := self._condition.ailment.slowdown) > 1:
            time.sleep((time.monotonic() - began_at) * (slowdown - 1))
        self.tally.note_step(chunks, began_at, time.monotonic())
        return tokens

    def _find_origin(self, sequence: Sequence) -> Origin:
        """A sequence keeps its salt only inside its encoding, so try the salts in use."""
        salts = {
            packed_encoding(adapter=sequence.adapter, cache_key=salt)(b"", b"", b""): salt
            for salt in set(self._salts.values())
        }
        return Origin(self._adapter_names.get(sequence.adapter, ""), salts[sequence.encoding(b"", b"", b"")])
