"""Finds the token ids that a server will run for a forwarded request. The server is the authority on them.

There are three ways to them. Each is used only while the servers have borne it out for the request's fingerprint:

1. Our own rendering is the server's.
2. It is the server's but for the opening, as when the server lists tools in its own way. The server's ids for that
   opening are then remembered, and only the later messages are rendered here.
3. The server says them when asked. Some of its routes are sure to be right, and others have yet to show it.

A server's sure answer settles the first two at once. Otherwise the request is placed by its outline, and its likeliest
ids are judged once it has run: by the server's count of them, and by whether their blocks show up in its events.
"""

from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.token_ids import ID_BYTES, count_ids
from warmroute_router.apis.chats import Fields, with_instructions_first
from warmroute_router.apis.fingerprints import Fingerprint, cuts_long_prompts, fingerprint_of
from warmroute_router.apis.forwarded import Api
from warmroute_router.intake.findings import Claim, Correction, Trial
from warmroute_router.intake.prompts import Intake
from warmroute_router.request import Chat


class ServerIds(NamedTuple):
    token_ids: bytes
    is_sure: bool
    """Whether the route that gave them renders this request just as the route that runs it does."""


class Scope(NamedTuple):
    """Whose request it is, and what may run it. No finding reaches from one scope into another."""

    tenant: str
    cache_key: str
    ways_of_rendering: frozenset[Hashable]
    shares_tokenizer: bool
    """If the servers do not, any new text may part our ids from theirs."""


class Rendering:
    """The ids of one request, as far as they are known."""

    def __init__(self, api: Api, fields: Fields, intake: Intake, scope: Scope, *, is_huge: bool) -> None:
        """`fields` are recalled. A huge request is neither rendered nor asked about. Raises HttpError."""
        self._api = api
        self._fields = fields
        self._intake = intake
        self._findings = intake.findings
        self._scope = scope
        self._fingerprint = fingerprint_of(api.path, fields) if api.to_chat and not is_huge else None
        self._own_ids = b"" if is_huge else self._render(fields)
        self._claims: list[Claim] = []  # Those that stand or fall with `token_ids`.
        self.token_ids = self._own_ids
        """Packed. If they are not exact, they are a guess, or empty."""
        self.is_exact = False
        self._may_be_own = bool(self._own_ids) and scope.shares_tokenizer and not cuts_long_prompts(fields)
        if self._fingerprint and self._may_be_own:
            self._recall(self._fingerprint)

    @property
    def needs_asking(self) -> bool:
        return self._fingerprint is not None and not self.is_exact

    def take(self, answer: ServerIds) -> None:
        """Call it only if the rendering `needs_asking`."""
        assert self._fingerprint is not None
        asked = self._claim("asked", self._fingerprint)
        self._claims = [asked]
        self.token_ids = answer.token_ids
        if answer.is_sure:
            self.is_exact = not self._findings.is_refuted(asked)
        else:
            self.is_exact = self._findings.recall(asked) is not None
        if self.is_exact and self._may_be_own:
            self._learn(self._fingerprint)

    @property
    def trial(self) -> Trial:
        """One server's word confirms nothing for servers that render in other ways."""
        may_confirm = not self.is_exact and len(self._scope.ways_of_rendering) == 1
        return Trial(self._findings, tuple(self._claims), count_ids(self.token_ids), may_confirm)

    def _recall(self, fingerprint: Fingerprint) -> None:
        whole = self._claim("own", fingerprint)
        self._claims = [whole]
        if self._findings.recall(whole) is not None:
            self.is_exact = True
            return
        later = self._claim_on_later_items(fingerprint)
        correction = self._findings.recall(later)
        if correction is not None and (token_ids := correction.apply(self._own_ids)):
            self._claims = [later]
            self.token_ids = token_ids
            self.is_exact = True

    def _learn(self, fingerprint: Fingerprint) -> None:
        whole = self._claim("own", fingerprint)
        if self.token_ids == self._own_ids:
            self._findings.confirm(whole)
            self._claims.append(whole)
            return
        self._findings.refute(whole)
        later = self._claim_on_later_items(fingerprint)
        correction = _correction_from(self._own_ids, self.token_ids)
        if self._render_opening(fingerprint).startswith(correction.own_start):
            self._findings.confirm(later, correction)
            self._claims.append(later)
        else:
            self._findings.refute(later)

    def _claim(self, way: str, fingerprint: Fingerprint) -> Claim:
        return Claim((way, self._scope, fingerprint.setting), fingerprint.features)

    def _claim_on_later_items(self, fingerprint: Fingerprint) -> Claim:
        opening, features = fingerprint.split()
        return Claim((opening, self._scope, fingerprint.setting), features)

    def _render_opening(self, fingerprint: Fingerprint) -> bytes:
        later_items = fingerprint.later_items
        lists = {name: items for name in ("messages", "input") if isinstance(items := self._fields.get(name), list)}
        opening = {name: items[: len(items) - later_items] for name, items in lists.items()}
        return self._render(self._fields | opening, opens_answer=False)

    def _render(self, fields: Fields, *, opens_answer: bool = True) -> bytes:
        """Empty if we cannot. That is no fault of the request, which the server may well take."""
        if self._api.to_chat:
            with suppress(InvalidRequestError, msgspec.ValidationError):
                chat = self._api.to_chat({name: value for name, value in fields.items() if value is not None})
                if not opens_answer:
                    chat = replace(chat, add_generation_prompt=False, continue_final_message=False)
                with suppress(InvalidRequestError):
                    return self._pack(chat)
                return self._pack(with_instructions_first(chat))
        return b""

    def _pack(self, chat: Chat) -> bytes:
        return self._intake.pack(0, chat, self._scope.cache_key, add_special_tokens=False, fits=False)


def _correction_from(own_ids: bytes, server_ids: bytes) -> Correction:
    """The shortest that makes the one into the other."""
    length = min(len(own_ids), len(server_ids))
    own_end, server_end = (np.frombuffer(ids[len(ids) - length :], "<u4") for ids in (own_ids, server_ids))
    differences = np.flatnonzero(own_end != server_end)
    shared_bytes = length - (int(differences[-1]) + 1 if len(differences) else 0) * ID_BYTES
    return Correction(own_ids[: len(own_ids) - shared_bytes], server_ids[: len(server_ids) - shared_bytes])
