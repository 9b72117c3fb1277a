"""Tells a caller of its tenant's limits, in the headers that OpenAI's and Anthropic's clients know."""

import math
import time

from warmroute_host.logs import timestamp
from warmroute_proto.errors import LimitError
from warmroute_router.quotas.budgets import Standing

Headers = list[tuple[bytes, bytes]]

_UNITS = (b"requests", b"tokens")
"""In the order of `Amounts`."""
_MINUTE_SECONDS = 60


def standing_headers(standing: Standing, *, is_for_anthropic: bool = False) -> Headers:
    headers = []
    for unit, limit, left in zip(_UNITS, standing.limits, standing.left, strict=False):
        if limit == math.inf:
            continue
        values = {
            b"limit": b"%d" % limit,
            b"remaining": b"%d" % left,
            b"reset": b"%ds" % math.ceil(standing.reset_seconds),
        }
        headers += [(b"x-ratelimit-%b-%b" % (name, unit), value) for name, value in values.items()]
        if is_for_anthropic:
            values[b"reset"] = timestamp(time.time() + standing.reset_seconds).encode()
            headers += [(b"anthropic-ratelimit-%b-%b" % (unit, name), value) for name, value in values.items()]
    return headers


def refusal_headers(error: LimitError) -> Headers:
    headers = [
        (b"retry-after", b"%d" % (error.retry_after or _MINUTE_SECONDS)),
        (b"x-ratelimit-exceeded", error.limit_name.encode()),
    ]
    return headers if error.retry_after else [*headers, (b"x-should-retry", b"false")]
