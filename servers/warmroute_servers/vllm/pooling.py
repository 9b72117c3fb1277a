"""Tells a server that embeds or scores from one that generates, and one such model from another."""

from contextlib import suppress

import msgspec

from warmroute_servers.questions import PROBE_FAULTS
from warmroute_servers.upstream import Upstream

_TEXTS = ("When does the ferry leave?", "It leaves the old harbour hourly.", "Seven purple kettles.")
_KEPT_NUMBERS = 64


async def sample_outputs(upstream: Upstream, model: str) -> tuple[float, ...]:
    """The start of a fixed text's embedding, or else the scores of fixed pairs. Empty if it gives neither."""
    with suppress(*PROBE_FAULTS):
        reply = msgspec.json.decode(await upstream.ask("/v1/embeddings", {"model": model, "input": _TEXTS[0]}))
        return tuple(map(float, reply["data"][0]["embedding"][:_KEPT_NUMBERS]))
    with suppress(*PROBE_FAULTS):
        fields = {"model": model, "query": _TEXTS[0], "documents": _TEXTS}
        results = msgspec.json.decode(await upstream.ask("/v1/rerank", fields))["results"]
        return tuple(float(each["relevance_score"]) for each in sorted(results, key=lambda each: each["index"]))
    return ()
