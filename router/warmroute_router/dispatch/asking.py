"""Asks outside servers for the token ids of a request, before it is placed.

A question goes as a job that runs no prompt, so it reaches a server behind a bridge too. Servers that may render in
different ways are all asked, one of each way, since the request may go to any. No failure here fails a request.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Hashable
from functools import partial
from http import HTTPStatus

from warmroute_proto.errors import ServingError, UnavailableError, UpstreamError
from warmroute_proto.link.jobs import Forward, Sample, Sampling
from warmroute_proto.token_ids import ID_BYTES
from warmroute_router.dispatch.fleet import Fleet
from warmroute_router.dispatch.link import JobTaker
from warmroute_router.dispatch.whole_reply import WholeReply
from warmroute_router.intake.rendering import ServerIds
from warmroute_router.loop_budget import SMALL_CHARACTERS, spare_the_loop
from warmroute_router.placement.worker_state import WorkerState
from warmroute_router.request import Prompt
from warmroute_servers.backend import IdRoute
from warmroute_servers.kinds import BACKENDS

PATIENCE_SECONDS = 5.0
"""For one server. It takes under a second to render the longest prompts."""

_TRIED_SERVERS = 2
_PAUSE_SECONDS = 60.0
"""How long a server that gave no answer is asked last, and a route that was closed is left alone."""
_CLOSED = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)
_QUICKLY_READ_BYTES = 16 * SMALL_CHARACTERS
_LATE = "no server gave the token ids in time"
_UNLIKE = "the servers render this request in different ways"
_UNLIKE_NOTE = (
    "it renders some requests unlike another server, so their predictions are estimates; "
    "give all servers one version and one chat template"
)


class Asker:
    def __init__(self, fleet: Fleet, model_type: str) -> None:
        self._fleet = fleet
        self._model_type = model_type

    async def ask(self, path: str, prompt: Prompt, *, takes_refusal: bool = True) -> ServerIds | ServingError:
        """The ids, or why there are none. `prompt` is that of a request which is forwarded to `path`.

        Without `takes_refusal`, a request that the server would not run is put to its other routes too.
        """
        by_way: defaultdict[Hashable, list[WorkerState]] = defaultdict(list)
        for worker in self._fleet.links:
            if not prompt.missing_on(worker.member) and not worker.health.is_stalled:
                by_way[worker.member.way_of_rendering].append(worker)
        questions = [self._ask_one_of(alike, path, prompt, takes_refusal) for alike in by_way.values()]
        answers = await asyncio.gather(*questions)
        if failure := next((answer for answer in answers if isinstance(answer, ServingError)), None):
            return failure
        found = [answer for answer in answers if isinstance(answer, ServerIds)]
        if not found:
            return UnavailableError(self._fleet.describe_lack_of_workers())
        if any(answer.token_ids != found[0].token_ids for answer in found):
            for alike in by_way.values():
                _note_estimates(alike, path, _UNLIKE_NOTE)
            return UpstreamError(_UNLIKE, HTTPStatus.CONFLICT)
        return ServerIds(found[0].token_ids, all(answer.is_sure for answer in found))

    async def _ask_one_of(
        self, alike: list[WorkerState], path: str, prompt: Prompt, takes_refusal: bool
    ) -> ServerIds | ServingError:
        traits = BACKENDS[alike[0].member.engine].traits
        if path not in traits.id_routes:
            for worker in alike:
                worker.estimated_paths.add(path)
            return UpstreamError(f"{traits.name} does not tell the token ids of {path}", HTTPStatus.NOT_IMPLEMENTED)
        best, *others = traits.id_routes[path]
        answer = await self._ask_route(alike, best, prompt)
        is_closed = answer is None
        for route in others:
            if answer is None or (isinstance(answer, ServingError) and not takes_refusal):
                answer = await self._ask_route(alike, route, prompt) or answer
        if answer is None or (is_closed and isinstance(answer, ServerIds) and not answer.is_sure):
            _note_estimates(alike, path, f"it has no {best.target}, so some predictions are estimates; {best.cure}")
        return answer or UpstreamError(f"the servers have no {best.target}; {best.cure}", HTTPStatus.NOT_IMPLEMENTED)

    async def _ask_route(
        self, alike: list[WorkerState], route: IdRoute, prompt: Prompt
    ) -> ServerIds | ServingError | None:
        """None if the route is closed on all of them."""
        now = time.monotonic()
        failures: list[ServingError] = []
        for worker in sorted(alike, key=partial(_reluctance, now)):
            if worker.closed_until.get(route.target, 0.0) > now:
                continue
            try:
                return await self._ask_worker(worker, route, prompt)
            except ServingError as error:
                if error.status in _CLOSED:
                    worker.closed_until[route.target] = now + _PAUSE_SECONDS
                    continue
                failures.append(error)
                if error.status == HTTPStatus.BAD_REQUEST or len(failures) == _TRIED_SERVERS:
                    break
        return failures[-1] if failures else None

    async def _ask_worker(self, worker: WorkerState, route: IdRoute, prompt: Prompt) -> ServerIds:
        """Raises ServingError."""
        assert prompt.forward is not None
        body = prompt.forward.body
        write = partial(route.write, body, worker.member.version, self._model_type)
        worker.open_questions += 1
        try:
            question = await spare_the_loop(write, is_small=len(body) <= _QUICKLY_READ_BYTES)
            forward = Forward(route.target, question.body, model=prompt.forward.model, token_ids=b"")
            job = Prompt(bytes(ID_BYTES), Sampling(max_tokens=0), forward=forward)  # An adapter changes no token.
            async with asyncio.timeout(PATIENCE_SECONDS):
                reply = await _run(self._fleet.links.get(worker), job)
            token_ids = await spare_the_loop(partial(route.read, reply), is_small=len(reply) <= _QUICKLY_READ_BYTES)
        except TimeoutError:
            worker.silent_until = time.monotonic() + _PAUSE_SECONDS
            raise UnavailableError(_LATE) from None
        except ValueError as error:
            raise UpstreamError(f"cannot read the answer to {route.target}: {error}", HTTPStatus.BAD_GATEWAY) from None
        finally:
            worker.open_questions -= 1
        return ServerIds(token_ids, question.is_sure)


def _reluctance(now: float, worker: WorkerState) -> tuple[bool, int, int, int]:
    """A server does not render what exceeds its own context."""
    is_unwell = worker.health.is_ailing or worker.silent_until > now
    return is_unwell, -worker.member.context_tokens, worker.open_questions, worker.load.sequences


def _note_estimates(workers: list[WorkerState], path: str, note: str) -> None:
    for worker in workers:
        worker.notes.add(note)
        worker.estimated_paths.add(path)


async def _run(link: JobTaker | None, job: Prompt) -> bytes:
    """The body of a good reply. Raises ServingError."""
    if link is None:
        raise UnavailableError("the server was lost")
    ended = asyncio.Event()
    reply = WholeReply(ended.set)
    job_id = link.submit(job, (Sample(0),), reply)
    try:
        await ended.wait()
    finally:
        link.forget(job_id, cancel=not reply.is_over)
    return reply.body()
