"""Adds records up, and prices the sums. Nothing is rounded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC
from decimal import MAX_PREC, Decimal, localcontext

from warmroute.billing.logs import Record
from warmroute_host.settings import Prices
from warmroute_router.observing.records import Outcome

_BILLED_OUTCOMES = (Outcome.OK, Outcome.CANCELLED)
_PRICED_TOKENS_EXPONENT = 6

Month = tuple[int, int]
"""A year and its month, in UTC."""


@dataclass(frozen=True)
class Row:
    """Users script against these fields. Amounts are None for a model without prices."""

    month: str | None
    key_name: str | None
    model: str | None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost: Decimal | None
    saved: Decimal | None
    """What the cached tokens would have cost on top, at the price of others."""
    unknown_cached_requests: int
    """Whose server did not tell `cached_tokens`. They are charged as if nothing was cached."""
    estimated_requests: int
    """This and the rest are the part of the above that is an estimate."""
    estimated_prompt_tokens: int
    estimated_cached_tokens: int
    estimated_completion_tokens: int
    estimated_cost: Decimal | None


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add(self, record: Record) -> None:
        self.requests += 1
        self.prompt_tokens += record.prompt_tokens
        self.cached_tokens += record.cached_tokens or 0
        self.completion_tokens += record.completion_tokens

    def cost(self, prices: Prices) -> Decimal:
        with localcontext(prec=MAX_PREC):
            full = self.prompt_tokens * prices.input + self.completion_tokens * prices.output
            return full.scaleb(-_PRICED_TOKENS_EXPONENT) - self.saved(prices)

    def saved(self, prices: Prices) -> Decimal:
        if prices.cached_input is None:
            return Decimal(0)
        with localcontext(prec=MAX_PREC):
            return (self.cached_tokens * (prices.input - prices.cached_input)).scaleb(-_PRICED_TOKENS_EXPONENT)


@dataclass(slots=True)
class _Account:
    whole: _Counts = field(default_factory=_Counts)
    estimated: _Counts = field(default_factory=_Counts)
    unknown_cached_requests: int = 0


class Totals:
    def __init__(self, only_month: Month | None = None, *, by_month: bool = False) -> None:
        self._only_month = only_month
        self._names_months = by_month or bool(only_month)
        self._accounts: defaultdict[tuple[Month | None, str | None, str | None], _Account] = defaultdict(_Account)

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.outcome not in _BILLED_OUTCOMES:
                continue
            month = None
            if self._names_months:
                time = record.time.astimezone(UTC)
                month = time.year, time.month
            if self._only_month and month != self._only_month:
                continue
            account = self._accounts[month, record.key_name, record.model]
            account.whole.add(record)
            if record.is_estimate:
                account.estimated.add(record)
            if record.cached_tokens is None:
                account.unknown_cached_requests += 1

    def rows(self, prices_by_model: Mapping[str, Prices | None]) -> list[Row]:
        rows = []
        for (month, key_name, model), account in self._accounts.items():
            prices = prices_by_model.get(model or "")
            whole, estimated = account.whole, account.estimated
            row = Row(
                month=f"{month[0]:04}-{month[1]:02}" if month else None,
                key_name=key_name,
                model=model,
                requests=whole.requests,
                prompt_tokens=whole.prompt_tokens,
                cached_tokens=whole.cached_tokens,
                completion_tokens=whole.completion_tokens,
                cost=whole.cost(prices) if prices else None,
                saved=whole.saved(prices) if prices else None,
                unknown_cached_requests=account.unknown_cached_requests,
                estimated_requests=estimated.requests,
                estimated_prompt_tokens=estimated.prompt_tokens,
                estimated_cached_tokens=estimated.cached_tokens,
                estimated_completion_tokens=estimated.completion_tokens,
                estimated_cost=estimated.cost(prices) if prices else None,
            )
            rows.append(row)
        return sorted(rows, key=lambda row: (row.month or "", row.key_name or "", row.model or ""))
