"""One cluster's index in Redis. Every call is one Lua script; `lua/prelude.lua` describes the keys."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlsplit

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, OutOfMemoryError, RedisError

from warmroute_index.errors import HistoryLostError, IndexFullError, IndexUnreachableError, JoinRefusedError
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.layout import Layout
from warmroute_index.ledger import Batch
from warmroute_index.members import WORKER_ID_BYTES, Member, WorkerId

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Part of every key. Raise it when the hashes or the Redis layout change: workers refill the new keys."""

_SCRIPTS = ("heartbeat", "join", "leave", "lookup", "remove", "roster", "store", "sweep")
_CALL_SECONDS = 3.0
_MAX_CONNECTIONS = 32
_SWEEP_STEP_ENTRIES = 500
_SWEEP_CLAIM_MS = 5_000


@dataclass(frozen=True)
class Roster:
    members: dict[WorkerId, Member]
    retired: tuple[WorkerId, ...]
    """Ids that entries may still name."""


class Query(NamedTuple):
    keys: bytes
    """A prompt's index keys, end to end."""
    resume_units: int = 0
    """How many of them to search for resume points."""
    ends_prompt: bool = False
    """Whether the last of those holds the prompt's last token."""

    @classmethod
    def for_prompt(cls, layout: Layout, keys: bytes, prompt_tokens: int) -> Self:
        """`prompt_tokens` is the length for the hit rule, which `keys` may exceed."""
        if layout.is_plain:
            return cls(keys)
        units = min(len(keys) // KEY_BYTES, (prompt_tokens - layout.lookahead_tokens) // layout.hash_unit_tokens)
        return cls(keys, units, units * layout.hash_unit_tokens == prompt_tokens)


class Answer(NamedTuple):
    """By worker, in hash units. It may name retired ids, and says nothing reliable about those."""

    matched_units: dict[WorkerId, int]
    """How far full attention holds the prompt."""
    resume_units: dict[WorkerId, int]
    """The hit, for workers that publish resume points."""


class IndexStore:
    """Any call may raise IndexUnreachableError."""

    def __init__(self, url: str, cluster: str, *, lease_seconds: float = 10.0) -> None:
        try:
            self.location = _without_secrets(url)
            # The client must not retry by itself: a publisher has to know which try Redis refused. Nor may it
            # time its writes, since on Python 3.11 the `asyncio.wait_for` that it uses can swallow a cancellation.
            pool = redis.BlockingConnectionPool.from_url(
                url, max_connections=_MAX_CONNECTIONS, socket_timeout=None, retry=Retry(NoBackoff(), 0)
            )
            self._lean_connection = pool.make_connection()  # Opens nothing yet, but checks the URL's options.
        except (TypeError, ValueError, RedisError) as error:
            # Without its "@", a URL's password is taken for the port, and the error would quote it.
            cause = "the port is not a number" if "Port" in str(error) else error
            raise IndexUnreachableError(f"the Redis URL must look like redis://HOST:PORT: {cause}") from None
        self._redis = redis.Redis.from_pool(pool)
        # The braces are a hash tag, which keeps both keys in one slot.
        prefix = f"warmroute:{FORMAT_VERSION}:{{{quote(cluster, safe='/')}}}"
        self.keys = (f"{prefix}:entries", f"{prefix}:members")
        self._scripts = {name: self._redis.register_script(_script_source(name)) for name in _SCRIPTS}
        self._lease_ms = round(lease_seconds * 1000)
        self._lean_lock = asyncio.Lock()
        self._records: dict[bytes, Member] = {}

    async def close(self) -> None:
        await self._lean_connection.disconnect(nowait=True)
        await self._redis.aclose()

    async def lookup(self, queries: Sequence[Query]) -> list[Answer]:
        arguments = [part for query in queries for part in (query.keys, query.resume_units, int(query.ends_prompt))]
        answers = await self._guard(self._look_up(arguments))
        return [Answer(_by_worker(depths), _by_worker(hits)) for depths, hits in answers]

    async def roster(self) -> Roster:
        """Retire the members whose lease has run out, and list the rest."""
        live, retired = await self._run("roster")
        members, parsed, self._records = {}, self._records, {}
        for worker_id, record in live:
            try:
                members[worker_id] = self._records[record] = parsed.get(record) or Member.from_json(record)
            except ValueError as error:
                logger.debug("skipping the unreadable record of worker %s: %s", worker_id.hex(), error)
        return Roster(members, tuple(retired))

    async def sweep(self) -> None:
        """Take retired ids off the entries in bounded steps, unless another process is doing so."""
        retired = (await self.roster()).retired
        sweeper, cursor = secrets.token_hex(8), b"0"
        while retired:
            cursor = await self._run("sweep", sweeper, _SWEEP_CLAIM_MS, cursor, _SWEEP_STEP_ENTRIES, *retired)
            if cursor in (None, b"0"):
                return

    async def join(self, worker_id: WorkerId, member: Member, former_id: WorkerId | None = None) -> None:
        """Admit a worker that holds nothing yet. Raises JoinRefusedError."""
        record = await self._run("join", worker_id, member.to_json(), self._lease_ms, former_id or b"")
        if record is not None:
            raise JoinRefusedError(_describe_mismatch(member, Member.from_json(record)))

    async def leave(self, worker_id: WorkerId) -> None:
        await self._run("leave", worker_id)

    async def write(self, worker_id: WorkerId, sequence: int, batch: Batch) -> None:
        """Apply a worker's batch number `sequence`, counting from 1. A repeat changes nothing.

        Raises HistoryLostError and IndexFullError.
        """
        script = "store" if batch.is_store else "remove"
        arguments = worker_id, sequence, self._lease_ms, b"".join(batch.items), batch.kind.value
        if not await self._guard(self._call_lean(script, *arguments)):
            raise HistoryLostError(f"the index lacks what came before batch {sequence}")

    async def heartbeat(self, worker_id: WorkerId, sequence: int) -> None:
        """Renew the lease of a worker whose last batch was `sequence`. Raises HistoryLostError."""
        if not await self._guard(self._call_lean("heartbeat", worker_id, sequence, self._lease_ms)):
            raise HistoryLostError(f"the index does not end at batch {sequence}")

    async def _look_up(self, arguments: list[bytes | int]) -> Any:
        with suppress(redis.ConnectionError):  # As after a restart of Redis.
            return await self._call_lean("lookup", *arguments)
        return await self._scripts["lookup"](self.keys, arguments)

    async def _call_lean(self, name: str, *arguments: bytes | str | int) -> Any:
        """For the calls that come with every request, whose cost the client's pool and layers would double."""
        script, connection = self._scripts[name], self._lean_connection
        async with self._lean_lock:
            with suppress(NoScriptError):
                try:
                    await connection.send_command("EVALSHA", script.sha, len(self.keys), *self.keys, *arguments)
                    return await connection.read_response()
                except BaseException:  # A late reply must not pass for the next one.
                    await connection.disconnect(nowait=True)
                    raise
        return await script(self.keys, arguments)

    async def _run(self, script: str, *arguments: bytes | str | int) -> Any:
        return await self._guard(self._scripts[script](self.keys, arguments))

    async def _guard(self, call: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await call
        except TimeoutError:
            raise IndexUnreachableError(f"Redis at {self.location} gave no answer in {_CALL_SECONDS:g} s") from None
        except OutOfMemoryError as error:
            raise IndexFullError(f"Redis at {self.location} is out of memory") from error
        except (RedisError, OSError, UnicodeError) as error:
            raise IndexUnreachableError(f"cannot use Redis at {self.location}: {error}") from error


def _by_worker(pairs: list[Any]) -> dict[WorkerId, int]:
    """From a count, then ids end to end, and so on. An id's last count stands."""
    return {
        WorkerId(ids[at : at + WORKER_ID_BYTES]): units
        for units, ids in zip(pairs[::2], pairs[1::2], strict=True)
        for at in range(0, len(ids), WORKER_ID_BYTES)
    }


def _script_source(name: str) -> str:
    """Put the prelude behind a script's first line, which Redis reads its flags from."""
    folder = files(__package__) / "lua"
    flags, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    return "\n".join([flags, (folder / "prelude.lua").read_text(), body])


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _describe_mismatch(joiner: Member, live: Member) -> str:
    if joiner.model_digest != live.model_digest:
        what, ours, theirs = "model", joiner.model_digest, live.model_digest
    else:
        what, ours, theirs = "tokenizer", joiner.tokenizer_digest, live.tokenizer_digest
    return (
        f"this worker's {what} is {ours} ({joiner.model!r}), but {live.name!r} in cluster {live.cluster!r} "
        f"has {theirs} ({live.model!r}); give each model its own --cluster"
    )
