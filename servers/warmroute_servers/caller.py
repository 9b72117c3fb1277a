"""Runs jobs on one rank of a server: builds their requests, and reads the replies as updates.

It runs in a router, or in a bridge that relays for routers. Nothing here wakes a task unless the server fails.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from msgspec.structs import replace

from warmroute_host.text_stream import Detokenizer
from warmroute_index.members import Member
from warmroute_proto.errors import (
    EngineError,
    InvalidRequestError,
    ServingError,
    UnavailableError,
    UpstreamError,
    one_line,
)
from warmroute_proto.link.jobs import Delta, Relayed, Stage, Submit, Update
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_servers.backend import Backend, Completion, HttpCall, SplitBackend
from warmroute_servers.connection import Head, is_stray_answer
from warmroute_servers.upstream import CallReader, RunningCall, Upstream

logger = logging.getLogger(__name__)

_SHORT_REPLY_BYTES = 2**20
"""A whole reply up to this size goes with its job's end."""


class CallListener(Protocol):
    """It hears nothing before `Caller.start` has returned, nor after `cancel`."""

    def on_stage(self, stage: Stage) -> None:
        """The job has got this far. `Stage.ANSWERED` is not told here."""

    def on_output(self, update: Update) -> None: ...

    @property
    def pass_on(self) -> Callable[[bytes], bool]:
        """May take a piece of a forwarded reply as it is. If it returns False, the piece goes to `on_output`."""

    def on_end(self, update: Update, *, is_answered: bool) -> None:
        """`is_answered` if the server has run the prompt to its end."""


@dataclass(frozen=True)
class Caller:
    upstream: Upstream
    backend: Backend
    rank: int | None
    detokenizer: Detokenizer
    check_server: Callable[[], Awaitable[None]]
    """Cancels every job if the server is down, so that those can move to another."""

    def start(self, submit: Submit, member: Member, listener: CallListener) -> "CalledJob":
        job = CalledJob(self, submit, listener)
        try:
            self._call(job, member)
        except Exception as error:
            job.fail(error)
        return job

    def _call(self, job: "CalledJob", member: Member) -> None:
        submit = job.submit
        model = self._model_for(submit, member, wanted=submit.forward.model if submit.forward else "")
        if submit.is_prefill_leg and isinstance(self.backend, SplitBackend):
            job.call(self.backend.prefill_leg(submit, model, self.rank, member.context_tokens), _ForwardReader(job))
            return
        if submit.forward:
            job.call(self.backend.forward(submit, model, self.rank), _ForwardReader(job))
            return
        detokenizer = self.detokenizer
        if submit.sampling.keep_special_tokens:
            detokenizer = detokenizer.keeping_special_tokens()
        completion = self.backend.completion(submit, model, self.rank, member.context_tokens, detokenizer)
        _start_calls(job, completion, completion.first_calls())

    def _model_for(self, submit: Submit, member: Member, wanted: str = "") -> str:
        """The server's name for it. Routers may know the model by other names too."""
        if member.adapter_digest(submit.adapter) is None:
            raise InvalidRequestError(f"this worker has none named {submit.adapter!r}", field="adapter")
        if submit.adapter:
            return self.backend.name_adapter(member.served_names[0], submit.adapter)
        return wanted if wanted in member.served_names else member.served_names[0]


class CalledJob:
    """A job's calls, which run at the same time."""

    def __init__(self, caller: Caller, submit: Submit, listener: CallListener) -> None:
        self.submit = submit
        self.listener = listener
        self.is_over = False
        self.open_calls = 0
        self.retry_after: int | None = None
        self._caller = caller
        self._calls: list[RunningCall] = []
        self._ending: asyncio.Task[None] | None = None

    def call(self, call: HttpCall, reader: CallReader) -> None:
        self._calls.append(self._caller.upstream.call(call, reader, is_new_work=not self.submit.is_moved))
        self.open_calls += 1

    def cancel(self) -> None:
        self._stop_calls()
        if self._ending:
            self._ending.cancel()

    def end(self, update: Update, *, is_answered: bool) -> None:
        self._stop_calls()
        self.listener.on_end(update, is_answered=is_answered)

    def end_badly(self, update: Update, status: int) -> None:
        """The fault is passed on only if the server is still up."""
        if not self.is_over:
            self._stop_calls()
            update = replace(update, retry_after=self.retry_after)
            self._ending = asyncio.create_task(self._end_once_checked(update, is_suspect=status >= 500))

    def fail(self, error: Exception) -> None:
        if not isinstance(error, ServingError):  # Each job must end, whatever the server has sent.
            logger.error("a job failed", exc_info=error)
            error = EngineError(f"cannot use {self._caller.backend.traits.name}'s reply: {one_line(error)}")
        self.end_badly(Update.of_error(self.submit.job_id, error), error.status)

    def lose(self, problem: str) -> None:
        self.fail(UnavailableError(f"the call to {self._caller.backend.traits.name} failed: {problem}"))

    def _stop_calls(self) -> None:
        self.is_over = True
        while self._calls:  # They point back here. Left to the collector, long requests would pile up.
            self._calls.pop().cancel()

    async def _end_once_checked(self, update: Update, *, is_suspect: bool) -> None:
        if is_suspect:
            await self._caller.check_server()
            await asyncio.sleep(0)  # Where this is cancelled, if the server is down.
        self._ending = None
        self.listener.on_end(update, is_answered=False)


class _ForwardReader:
    """Passes a reply on as it comes. A short, whole one and a refusal are kept, to go with the job's end."""

    def __init__(self, job: CalledJob) -> None:
        self._job = job
        self._job_id = job.submit.job_id
        self._pass_on = job.listener.pass_on
        self._kept: list[bytes] | None = None
        self.on_lost = job.lose
        self.on_unsent = job.fail

    def on_head(self, head: Head) -> None:
        self._head = head
        self._job.retry_after = head.retry_after
        if head.status == 200:
            self._job.listener.on_stage(Stage.ACCEPTED)
        if head.status != 200 or (head.content_length is not None and head.content_length <= _SHORT_REPLY_BYTES):
            self._kept = []
        else:
            self._job.listener.on_output(Update(self._job_id, relayed=Relayed(b"", head.status, head.content_type)))

    def on_body(self, piece: bytes) -> None:
        if self._kept is not None:
            self._kept.append(piece)
        elif not self._pass_on(piece):
            self._job.listener.on_output(Update(self._job_id, relayed=Relayed(piece)))

    def on_end(self) -> None:
        status, content_type, *_ = self._head
        whole = None if self._kept is None else Relayed(b"".join(self._kept), status, content_type)
        endings = tuple([Delta(sample.index, (), "", "stop") for sample in self._job.submit.samples])
        last = Update(self._job_id, deltas=endings, relayed=whole)
        if status == 200:
            self._job.end(last, is_answered=True)
        else:
            self._job.end_badly(last, status)


class _CompletionReader:
    def __init__(self, job: CalledJob, completion: Completion, call_number: int) -> None:
        self._job = job
        self._completion = completion
        self._number = call_number
        self._splitter = EventSplitter()
        self._status = 0
        self._whole = bytearray()
        """A refusal, or a reply that is no stream."""
        self._has_output = False
        self.on_lost = job.lose
        self.on_unsent = job.fail

    def on_head(self, head: Head) -> None:
        self._status = head.status
        self._job.retry_after = head.retry_after
        if is_stray_answer(head.status, head.content_type):
            self._job.lose(f"something else answered in its place, with status {head.status}")
        elif head.status == 200:
            self._job.listener.on_stage(Stage.ACCEPTED)

    def on_body(self, piece: bytes) -> None:
        if self._status != 200 or not self._completion.is_streamed:
            self._whole += piece
            return
        job = self._job
        try:
            for event in self._splitter.push(piece):
                data = split_event(event)[1]
                if job.is_over or not data or data == b"[DONE]":
                    continue
                if not self._has_output:
                    self._has_output = True
                    job.listener.on_stage(Stage.PREFILLED)
                if update := self._completion.read(self._number, data):
                    job.listener.on_output(update)
                elif self._completion.needs_no_more:
                    job.end(self._completion.last_update(), is_answered=True)
        except Exception as error:
            job.fail(error)

    def on_end(self) -> None:
        self._job.open_calls -= 1
        try:
            self._finish_call()
        except Exception as error:
            self._job.fail(error)

    def _finish_call(self) -> None:
        job = self._job
        completion = self._completion
        if self._status != 200:
            raise UpstreamError.from_body(bytes(self._whole), self._status)
        if not completion.is_streamed and (update := completion.read(self._number, bytes(self._whole))):
            job.listener.on_output(update)
        if job.is_over:
            return
        if not completion.is_finished(self._number):
            job.lose("its stream ended early")
            return
        _start_calls(job, completion, completion.calls_after(self._number))
        if not job.open_calls:
            job.end(completion.last_update(), is_answered=True)


def _start_calls(job: CalledJob, completion: Completion, calls: dict[int, HttpCall]) -> None:
    for number, call in calls.items():
        job.call(call, _CompletionReader(job, completion, number))
