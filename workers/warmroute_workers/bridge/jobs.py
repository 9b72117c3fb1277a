"""Runs a worker's jobs on one rank of an outside server, each as a task, and counts their load."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec
from msgspec.structs import replace

from warmroute_host.text_stream import Detokenizer
from warmroute_proto.errors import (
    EngineError,
    InvalidRequestError,
    ServingError,
    UnavailableError,
    UpstreamError,
    one_line,
)
from warmroute_proto.link.jobs import Command, Delta, Forward, Load, Relayed, Submit, Update
from warmroute_proto.link.outline import outline_of
from warmroute_proto.link.sse import EventSplitter, split_event
from warmroute_proto.token_ids import count_ids
from warmroute_servers.backend import Backend, Completion
from warmroute_servers.upstream import ServerLostError, Upstream, raise_if_refused
from warmroute_workers.bridge.mirror.rank_cache import RankCache
from warmroute_workers.bridge.mirror.recent_prompts import SentPrompt
from warmroute_workers.progress import Outgoing, Progress
from warmroute_workers.serving.service import WorkerService

logger = logging.getLogger(__name__)

_UNTIMED_TOKENS_PER_SECOND = 10_000.0
_SHORT_REPLY_BYTES = 2**20


@dataclass(eq=False)
class _Job:
    owner: int
    submit: Submit
    prompt: SentPrompt
    """Empty for a forwarded request that the router has not rendered."""
    outline: SentPrompt | None
    load: Load = field(default_factory=Load)


class RankJobs:
    def __init__(
        self,
        service: WorkerService,
        cache: RankCache,
        upstream: Upstream,
        backend: Backend,
        rank: int | None,
        detokenizer: Detokenizer,
        check_server: Callable[[], Awaitable[None]],
    ) -> None:
        """`check_server` closes the routers' links if the server is down."""
        self._service = service
        self._cache = cache
        self._upstream = upstream
        self._backend = backend
        self._rank = rank
        self._detokenizers = {False: detokenizer, True: detokenizer.keeping_special_tokens()}
        self._check_server = check_server
        self._tasks: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._loads: dict[int, Load] = {}
        self._gauges = cache.gauges

    def send(self, owner: int, commands: list[Command]) -> None:
        for command in commands:
            key = owner, command.job_id
            if not isinstance(command, Submit):
                if task := self._tasks.get(key):
                    task.cancel()
            elif key not in self._tasks:
                self._tasks[key] = task = asyncio.create_task(self._run(owner, command))
                task.add_done_callback(lambda _, key=key: self._tasks.pop(key))  # type: ignore[misc]

    def cancel_all(self, owner: int) -> None:
        for (job_owner, _), task in self._tasks.items():
            if job_owner == owner:
                task.cancel()

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def report_gauges(self) -> None:
        if self._cache.gauges != self._gauges:
            self._gauges = self._cache.gauges
            self._report()
            self._service.report_to_all()

    async def _run(self, owner: int, submit: Submit) -> None:
        forward = submit.forward
        token_ids = forward.rendered_ids(submit.prompt) if forward else submit.prompt
        prompt = SentPrompt(token_ids, submit.adapter, submit.cache_key)
        outline = SentPrompt(_outline(submit, forward), submit.adapter, submit.cache_key) if forward else None
        job = _Job(owner, submit, prompt, outline)
        tokens = count_ids(submit.prompt)
        samples = len(submit.samples)
        held_tokens = max(self._cache.held_tokens(sent) for sent in (prompt, outline) if sent)
        try:
            self._set_load(job, Load(samples, max(tokens - held_tokens, 0), samples * tokens))
            try:
                last = await self._run_checked(job)
            except ServingError as error:
                last = Update.of_error(submit.job_id, error)
        finally:
            self._gauges = self._cache.gauges
            self._set_load(job, Load())
        self._report(Outgoing(owner, last, ends_job=True))

    async def _run_checked(self, job: _Job) -> Update:
        """Run a job. If the server turns out to be down, the job is cancelled, and its router tries another worker."""
        try:
            with self._cache.running(job.prompt, job.outline) as stored:
                forward = job.submit.forward
                return await (self._forward(job, forward, stored) if forward else self._complete(job))
        except ServerLostError as error:
            await self._check_server()
            raise UnavailableError(f"the call to {self._backend.name} failed: {error}") from None
        except UpstreamError as error:
            if error.status >= 500:
                await self._check_server()
            raise
        except ServingError:
            raise
        except Exception as error:  # A router must hear the end of every job, whatever the server has sent.
            logger.exception("a job failed")
            raise EngineError(f"cannot use {self._backend.name}'s reply: {one_line(error)}") from None

    async def _complete(self, job: _Job) -> Update:
        submit = job.submit
        detokenizer = self._detokenizers[submit.sampling.keep_special_tokens]
        context_tokens = self._service.member.context_tokens
        completion = self._backend.completion(submit, self._model_of(submit), self._rank, context_tokens, detokenizer)
        calls = [asyncio.create_task(self._stream(job, completion, number)) for number in range(len(completion.calls))]
        try:
            await asyncio.gather(*calls)
        finally:
            for call in calls:
                call.cancel()
        await self._cache.note_answered(job.prompt, None, "")
        return completion.last_update()

    async def _stream(self, job: _Job, completion: Completion, call_number: int) -> None:
        async with self._upstream.call(*completion.calls[call_number]) as response:
            await raise_if_refused(response)
            self._cache.note_accepted(job.prompt, None)
            splitter = EventSplitter()
            async for piece in response.content.iter_any():
                for _, data in map(split_event, splitter.push(piece)):
                    if data in (b"", b"[DONE]"):
                        continue
                    self._note_prefilled(job)
                    if update := completion.read(call_number, data):
                        self._report(Outgoing(job.owner, update, ends_job=False))
        if not completion.is_finished(call_number):
            raise ServerLostError("its stream ended early")

    async def _forward(self, job: _Job, forward: Forward, stored: asyncio.Event) -> Update:
        call = self._backend.forward(forward, self._model_of(job.submit, forward.model), self._rank)
        prefill = asyncio.create_task(self._await_prefill(job, stored))
        try:
            async with self._upstream.call(*call) as response:
                if response.status == 200:
                    self._cache.note_accepted(job.prompt, job.outline)
                elif response.status >= 500:
                    await self._check_server()
                rest = await self._relay(job, response)
        finally:
            prefill.cancel()
        if response.status == 200:
            if job.load.prefill_tokens:  # The wait for its events must not make an idle server look busy.
                self._tell_prefilled(job)
            await self._cache.note_answered(job.prompt, job.outline, forward.shape)
        endings = tuple(Delta(sample.index, (), "", "stop") for sample in job.submit.samples)
        return Update(job.submit.job_id, deltas=endings, relayed=rest)

    async def _relay(self, job: _Job, response: aiohttp.ClientResponse) -> Relayed | None:
        """Pass a reply on as it comes. A short, whole one is returned instead, to go with the job's end."""
        head = Relayed(b"", response.status, response.headers.get("Content-Type", ""))
        if response.content_length is not None and response.content_length <= _SHORT_REPLY_BYTES:
            return replace(head, body=await response.read())
        self._report(Outgoing(job.owner, Update(job.submit.job_id, relayed=head), ends_job=False))
        async for piece in response.content.iter_any():
            self._report(Outgoing(job.owner, Update(job.submit.job_id, relayed=Relayed(piece)), ends_job=False))
        return None

    async def _await_prefill(self, job: _Job, stored: asyncio.Event) -> None:
        """Tell when a prefill ends: by the events, or else by the server's speed. A whole reply does not show it."""
        queued_tokens = sum(load.prefill_tokens for load in self._loads.values())
        speed = self._gauges.prefill_tokens_per_second or _UNTIMED_TOKENS_PER_SECOND
        with suppress(TimeoutError):
            async with asyncio.timeout(queued_tokens / speed):
                await stored.wait()
        self._tell_prefilled(job)

    def _tell_prefilled(self, job: _Job) -> None:
        """A forwarded request has no token ids to send, so an empty delta stands for its first."""
        self._note_prefilled(job)
        self._report(Outgoing(job.owner, Update(job.submit.job_id, deltas=(Delta(0, (), ""),)), ends_job=False))

    def _model_of(self, submit: Submit, wanted: str = "") -> str:
        """The server's name for it. Routers may know the model by other names too."""
        member = self._service.member
        if member.adapter_digest(submit.adapter) is None:
            raise InvalidRequestError(f"this worker has none named {submit.adapter!r}", field="adapter")
        return submit.adapter or (wanted if wanted in member.served_names else member.served_names[0])

    def _note_prefilled(self, job: _Job) -> None:
        if job.load.prefill_tokens:
            self._set_load(job, replace(job.load, prefill_tokens=0))

    def _set_load(self, job: _Job, load: Load) -> None:
        loads = {**self._loads, job.owner: self._loads.get(job.owner, Load()) - job.load + load}
        self._loads = {owner: load for owner, load in loads.items() if load.sequences}
        job.load = load
        self._report()

    def _report(self, *outgoing: Outgoing) -> None:
        self._service.on_progress(Progress([*outgoing], [], self._loads, self._gauges))


def _outline(submit: Submit, forward: Forward) -> bytes:
    """A forwarded request's outline. An older router makes it only to place by it."""
    if forward.outline is not None:
        return forward.outline
    if forward.token_ids is None:
        try:
            return outline_of(msgspec.json.decode(forward.body), forward.outline_tokens)
        except (ValueError, RecursionError):  # The job must still end, with whatever fault the body leads to.
            return b""
    return submit.prompt if forward.outline_tokens else b""
