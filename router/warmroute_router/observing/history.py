"""The last hour, minute by minute, for the status page's plots."""

from collections import Counter, defaultdict

from warmroute_router.observing.figures import EVERYONE, Minute, MinuteSums

MINUTES = 60


class History:
    """Times are in seconds since 1970, on which the processes of one router agree."""

    def __init__(self) -> None:
        self._sums: MinuteSums = {}

    def add(
        self,
        tenant_name: str,
        time: float,
        prompt_tokens: int,
        cached_tokens: int | None,
        first_token_seconds: float | None,
    ) -> None:
        sums = self._open(int(time // 60))[tenant_name]
        if cached_tokens is not None:
            sums["prompt_tokens"] += prompt_tokens
            sums["cached_tokens"] += cached_tokens
        if first_token_seconds is not None:
            sums["first_tokens"] += 1
            sums["first_token_microseconds"] += round(first_token_seconds * 1e6)

    def hand_over(self) -> MinuteSums:
        """All that it holds, for another to `take`."""
        sums = self._sums
        self._sums = {}
        return sums

    def take(self, other: MinuteSums) -> None:
        for minute, by_tenant in other.items():
            for name, sums in by_tenant.items():
                self._open(minute)[name].update(sums)

    def last_hour(self, tenant_name: str, now: float) -> list[Minute]:
        """The oldest minute first. The name may be EVERYONE."""
        first = int(now // 60) - MINUTES + 1
        return [self._describe(minute, tenant_name) for minute in range(first, first + MINUTES)]

    def _open(self, minute: int) -> defaultdict[str, Counter[str]]:
        if minute not in self._sums:
            for old in [each for each in self._sums if each <= minute - MINUTES]:
                del self._sums[old]
            self._sums[minute] = defaultdict(Counter)
        return self._sums[minute]

    def _describe(self, minute: int, tenant_name: str) -> Minute:
        total = Counter[str]()
        for name, sums in self._sums.get(minute, {}).items():
            if tenant_name in (EVERYONE, name):
                total.update(sums)
        mean = total["first_token_microseconds"] / total["first_tokens"] / 1e6 if total["first_tokens"] else None
        return Minute(total["prompt_tokens"], total["cached_tokens"], mean)
