"""What servers have shown about ways to a request's token ids, such as rendering it here. Threads may share this.

A *claim* is that one way gives the server's ids for one fingerprint. Rules:

- A claim holds if it was confirmed for a request that had all of its features.
- A claim that was refuted stays so, and so does any that has all of its features: they may be what differed.
- Claims with different keys have nothing to do with each other. A key has the tenant in it.
"""

from collections.abc import Hashable
from typing import NamedTuple

from warmroute_index.memo import Memo
from warmroute_router.apis.fingerprints import Features

MAX_BYTES = 2**26

_KEPT_FINDINGS = 16
"""Of each sort, under one key."""
_FEATURE_BYTES = 150
_KEY_BYTES = 500


class Claim(NamedTuple):
    key: Hashable
    features: Features


class Correction(NamedTuple):
    """The server's ids are ours, with another start. Both starts are packed."""

    own_start: bytes = b""
    server_start: bytes = b""

    def apply(self, own_ids: bytes) -> bytes:
        """Empty if the ids start in another way."""
        if not own_ids.startswith(self.own_start):
            return b""
        return self.server_start + own_ids[len(self.own_start) :]


_NO_CORRECTION = Correction()


class _Known(NamedTuple):
    confirmed: tuple[tuple[Features, Correction], ...] = ()
    refuted: tuple[Features, ...] = ()


class Findings:
    def __init__(self) -> None:
        self._known: Memo[Hashable, _Known] = Memo(MAX_BYTES, _measure)

    def recall(self, claim: Claim) -> Correction | None:
        """None unless the claim holds."""
        if self.is_refuted(claim):
            return None
        confirmed = self._under(claim).confirmed
        return next((correction for features, correction in confirmed if claim.features <= features), None)

    def is_refuted(self, claim: Claim) -> bool:
        return any(features <= claim.features for features in self._under(claim).refuted)

    def confirm(self, claim: Claim, correction: Correction = _NO_CORRECTION) -> None:
        known = self._under(claim)
        others = [finding for finding in known.confirmed if not finding[0] <= claim.features]
        confirmed = ((claim.features, correction), *others)
        self._known.keep({claim.key: known._replace(confirmed=confirmed[:_KEPT_FINDINGS])})

    def doubt(self, claim: Claim) -> None:
        """It has to be confirmed again."""
        known = self._under(claim)
        confirmed = tuple(finding for finding in known.confirmed if not claim.features <= finding[0])
        self._known.keep({claim.key: known._replace(confirmed=confirmed)})

    def refute(self, claim: Claim) -> None:
        if not self.is_refuted(claim):
            self.doubt(claim)
            known = self._under(claim)
            self._known.keep({claim.key: known._replace(refuted=(claim.features, *known.refuted)[:_KEPT_FINDINGS])})

    def _under(self, claim: Claim) -> _Known:
        return self._known.get(claim.key) or _Known()


class Trial(NamedTuple):
    """The claims that running one request puts to the test."""

    findings: Findings
    claims: tuple[Claim, ...]
    tokens: int
    may_confirm: bool

    def judge(self, counted_tokens: int, were_stored: bool | None) -> None:
        """Take the server's count, and what its events showed. Those may only be late, so they refute nothing."""
        for claim in self.claims:
            if counted_tokens != self.tokens:
                self.findings.refute(claim)
            elif were_stored is False:
                self.findings.doubt(claim)
            elif were_stored and self.may_confirm:
                self.findings.confirm(claim)


def _measure(_: Hashable, known: _Known) -> int:
    features = sum(map(len, known.refuted)) + sum(len(features) for features, _ in known.confirmed)
    starts = sum(len(start) for _, correction in known.confirmed for start in correction)
    return _KEY_BYTES + features * _FEATURE_BYTES + starts
