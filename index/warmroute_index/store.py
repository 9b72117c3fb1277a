"""One cluster's index in Redis. Every call is one Lua script; `lua/prelude.lua` describes the keys."""

import hashlib
import logging
import secrets
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, Self
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct
from redis.exceptions import RedisError

from warmroute_index.errors import HistoryLostError, IndexFullError, IndexUnreachableError, JoinRefusedError
from warmroute_index.hashing import KEY_BYTES
from warmroute_index.layout import Layout
from warmroute_index.ledger import Batch
from warmroute_index.members import WORKER_ID_BYTES, Member, ModelMarks, WorkerId
from warmroute_index.pipe import CALL_SECONDS, Pipe, RefusedError
from warmroute_index.refusals import describe_refusal
from warmroute_index.sentinel import SENTINEL_FORM, SentinelPipe, is_sentinel_url
from warmroute_index.tiers import view_id

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
"""Part of every key. Raise it when the hashes or the Redis layout change: workers refill the new keys."""

_SCRIPTS = (
    "check",
    "clusters",
    "heartbeat",
    "incumbent",
    "join",
    "leave",
    "lookup",
    "notices",
    "remove",
    "roster",
    "store",
    "sweep",
)
_DIRECTORY = f"warmroute:{FORMAT_VERSION}:clusters"
_INCUMBENTS = f"warmroute:{FORMAT_VERSION}:incumbents"
_SWEEP_STEP_ENTRIES = 500
_SWEEP_CLAIM_MS = 5_000


class Query(Struct, frozen=True):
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
    """By `view_id`, in hash units. It may name retired ids, and says nothing reliable about those."""

    matched_units: dict[WorkerId, int]
    """How far full attention holds the prompt."""
    resume_units: dict[WorkerId, int]
    """The hit, for workers that publish resume points."""


class IndexStore:
    """Any call may raise IndexUnreachableError."""

    def __init__(self, url: str, cluster: str, *, lease_seconds: float = 10.0, beside: Self | None = None) -> None:
        """With a store to be `beside`, it uses that one's connection. Calls for many clusters then share a write."""
        self._owns_pipe = beside is None
        self._pipe: Pipe | SentinelPipe
        try:
            self.location = _without_secrets(url)
            self._pipe = beside._pipe if beside else (SentinelPipe if is_sentinel_url(url) else Pipe)(url)
        except (TypeError, ValueError, RedisError) as error:
            # Without its "@", a URL's password is taken for the port, and the error would quote it.
            cause = "the port is not a number" if "Port" in str(error) else error
            form = SENTINEL_FORM if is_sentinel_url(url) else "redis://HOST:PORT"
            raise IndexUnreachableError(f"the Redis URL must look like {form}: {cause}") from None
        # The braces are a hash tag, which keeps both keys in one slot.
        prefix = f"warmroute:{FORMAT_VERSION}:{{{quote(cluster, safe='/')}}}"
        self.keys = (f"{prefix}:entries", f"{prefix}:members")
        self._board_prefix = f"{prefix}:board:"
        self._scripts = {name: _read_script(name) for name in _SCRIPTS}
        self._lease_ms = round(lease_seconds * 1000)
        self._records: dict[bytes, Member] = {}

    async def close(self) -> None:
        if self._owns_pipe:
            await self._pipe.close()

    async def check(self) -> None:
        """Raises IndexUnreachableError unless this Redis, and our user there, can do all that the index needs."""
        if denied := await self._run("check"):
            rules = b" ".join(denied).decode()
            raise IndexUnreachableError(f"cannot use Redis at {self.location}: the ACL of this user lacks {rules}")

    async def lookup(self, queries: Sequence[Query], seconds: float = CALL_SECONDS) -> list[Answer]:
        arguments = [part for query in queries for part in (query.keys, query.resume_units, int(query.ends_prompt))]
        answers = await self._run("lookup", *arguments, seconds=seconds)
        return [Answer(_by_worker(depths), _by_worker(hits)) for depths, hits in answers]

    async def clusters(self) -> list[str]:
        """The names of all in this Redis that have members, or had some when their roster was last read."""
        return [name.decode(errors="replace") for name in (await self._run("clusters", _DIRECTORY))[1::2]]

    async def incumbent(self, marks: ModelMarks | None = None) -> ModelMarks | None:
        """Those of the model that the cluster's outside servers ran last. `marks` replace them."""
        record = await self._run("incumbent", _INCUMBENTS, msgspec.json.encode(marks) if marks else b"")
        try:
            return msgspec.json.decode(record or b"", type=ModelMarks)
        except ValueError:
            return None

    async def roster(self) -> dict[WorkerId, Member]:
        """Retire the members whose lease has run out, and list the rest."""
        live, _ = await self._run("roster", _DIRECTORY)
        members, parsed, self._records = {}, self._records, {}
        for worker_id, record in live:
            try:
                members[worker_id] = self._records[record] = parsed.get(record) or Member.from_json(record)
            except ValueError as error:
                logger.debug("skipping the unreadable record of worker %s: %s", worker_id.hex(), error)
        return members

    async def sweep(self) -> None:
        """Take retired ids off the entries in bounded steps, unless another process is doing so."""
        _, retired = await self._run("roster", _DIRECTORY)
        sweeper, cursor = secrets.token_hex(8), b"0"
        while retired:
            cursor = await self._run("sweep", sweeper, _SWEEP_CLAIM_MS, cursor, _SWEEP_STEP_ENTRIES, *retired)
            if cursor in (None, b"0"):
                return

    async def join(self, worker_id: WorkerId, member: Member, former_id: WorkerId | None = None) -> None:
        """Admit a worker that holds nothing yet. Raises JoinRefusedError."""
        record = await self._run("join", worker_id, member.to_json(), self._lease_ms, former_id or b"", _DIRECTORY)
        if record is not None:
            raise JoinRefusedError(_describe_mismatch(member, Member.from_json(record)))

    async def leave(self, worker_id: WorkerId) -> None:
        await self._run("leave", worker_id, _DIRECTORY)

    async def write(self, worker_id: WorkerId, sequence: int, batch: Batch) -> None:
        """Apply a worker's batch number `sequence`, counting from 1. A repeat changes nothing.

        Raises HistoryLostError and IndexFullError.
        """
        script = "store" if batch.is_store else "remove"
        holders = b"".join([view_id(worker_id, view) for view in batch.views])
        arguments = worker_id, sequence, self._lease_ms, b"".join(batch.items), batch.kind.value, holders
        if not await self._run(script, *arguments):
            raise HistoryLostError(f"the index lacks what came before batch {sequence}")

    async def heartbeat(self, worker_id: WorkerId, sequence: int) -> None:
        """Renew the lease of a worker whose last batch was `sequence`. Raises HistoryLostError."""
        if not await self._run("heartbeat", worker_id, sequence, self._lease_ms):
            raise HistoryLostError(f"the index does not end at batch {sequence}")

    async def post_notice(
        self, board: str, author: str, text: bytes, kept_seconds: float, seconds: float
    ) -> list[tuple[float, bytes]]:
        """Replace a router's notice, or take it down with no text. Returns the others', each with its age."""
        keys = (self._board_prefix + board,)
        others = await self._run("notices", author, text, round(kept_seconds * 1000), seconds=seconds, keys=keys)
        return [(age_ms / 1000, other) for age_ms, other in others]

    async def _run(
        self, script: str, *arguments: bytes | str | int, seconds: float = CALL_SECONDS, keys: Sequence[str] = ()
    ) -> Any:
        keys = keys or self.keys
        source, digest = self._scripts[script]
        try:
            try:
                return await self._pipe.call(("EVALSHA", digest, len(keys), *keys, *arguments), seconds)
            except RefusedError as error:
                if not str(error).startswith("NOSCRIPT"):
                    raise
            return await self._pipe.call(("EVAL", source, len(keys), *keys, *arguments), seconds)
        except TimeoutError:
            raise IndexUnreachableError(f"Redis at {self.location} gave no answer in {seconds:g} s") from None
        except RefusedError as error:
            if str(error).startswith("OOM"):
                raise IndexFullError(f"Redis at {self.location} is out of memory") from error
            cause = describe_refusal(str(error))
            raise IndexUnreachableError(f"cannot use Redis at {self.location}: {cause}") from error
        except (RedisError, OSError, UnicodeError) as error:
            raise IndexUnreachableError(f"cannot use Redis at {self.location}: {error}") from error


def _by_worker(pairs: list[Any]) -> dict[WorkerId, int]:
    """From a count, then ids end to end, and so on. An id's last count stands."""
    if not pairs:
        return {}
    return {
        WorkerId(ids[at : at + WORKER_ID_BYTES]): units
        for units, ids in zip(pairs[::2], pairs[1::2], strict=True)
        for at in range(0, len(ids), WORKER_ID_BYTES)
    }


@cache
def _read_script(name: str) -> tuple[bytes, str]:
    """Its source and Redis's digest of that. The prelude goes behind the first line, which holds the flags."""
    folder = files(__package__) / "lua"
    flags, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    source = "\n".join([flags, (folder / "prelude.lua").read_text(), body]).encode()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


def _without_secrets(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _describe_mismatch(joiner: Member, live: Member) -> str:
    if not joiner.may_run_model_of(live):
        what, ours, theirs = "model", joiner.model_digest, live.model_digest
    else:
        what, ours, theirs = "tokenizer", joiner.tokenizer_digest, live.tokenizer_digest
    return (
        f"this worker's {what} is {ours} ({joiner.model!r}), but {live.name!r} in cluster {live.cluster!r} "
        f"has {theirs} ({live.model!r}); give each model its own --cluster"
    )
