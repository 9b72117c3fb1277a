"""Reads request traces in Mooncake's format: JSON Lines, plain or gzipped."""

import codecs
import gzip
import itertools
import random
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

MOONCAKE_BLOCK_TOKENS = 512
_MAX_TOKENS = 2**24


class TraceError(Exception):
    """A trace that cannot be used. The message names the file and the line."""


class Row(msgspec.Struct, frozen=True, order=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """In milliseconds."""
    input_length: Annotated[int, msgspec.Meta(ge=1, le=_MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=_MAX_TOKENS)]
    hash_ids: tuple[int, ...]


class TracedRequest(NamedTuple):
    arrival_seconds: float
    prompt_tokens: int
    output_tokens: int
    prefixes: tuple[int, ...]
    """For each block of the trace, a number that stands for the prompt up to there. The last may be partial."""


@dataclass(frozen=True)
class TrafficTrace:
    """The requests that reached a service: when each came, how long it was, and which prefixes it shared."""

    name: str
    rows: Sequence[Row]
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    """How many tokens one of `hash_ids` stands for."""

    def schedule(self, speedup: float, seed: int) -> list[TracedRequest]:
        """The requests by arrival. Rows that share a timestamp are shuffled by `seed` and spread up to the next."""
        rng = random.Random(seed)
        requests = []
        numbers: dict[tuple[int, object], int] = {}
        groups = [list(group) for _, group in itertools.groupby(sorted(self.rows), lambda row: row.timestamp)]
        times = [group[0].timestamp for group in groups]
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)] or [0.0]
        for group, gap in zip(groups, [*gaps, gaps[-1]], strict=False):
            rng.shuffle(group)
            for place, row in enumerate(group):
                # Some traces' ids cover one block alone, so each is numbered together with what precedes it.
                ids: list[object] = [*row.hash_ids]
                if len(ids) * self.block_tokens < row.input_length:
                    ids.append(object())
                prefix = -1
                prefixes = tuple(prefix := numbers.setdefault((prefix, id_), len(numbers)) for id_ in ids)
                seconds = (row.timestamp - times[0] + gap * place / len(group)) / 1000 / speedup
                requests.append(TracedRequest(seconds, row.input_length, max(1, row.output_length), prefixes))
        return requests


def read_trace(path: Path, block_sizes: Sequence[int] = (MOONCAKE_BLOCK_TOKENS,)) -> TrafficTrace:
    """Reads a file, with the first of `block_sizes` that fits every row. Raises TraceError."""
    rows = dict(_read_rows(path))
    if not rows:
        raise TraceError(f"{path}: the trace has no requests")
    problems = []
    for size in block_sizes:
        misfit = next((line for line, row in rows.items() if not _fits(row, size)), None)
        if misfit is None:
            return TrafficTrace(path.name, list(rows.values()), size)
        row = rows[misfit]
        problems.append(
            f"{path}, line {misfit}: {row.input_length} tokens need {-(-row.input_length // size)} hash_ids, "
            f"not {len(row.hash_ids)}; if an id does not stand for {size} tokens, give --trace-block-size"
        )
    raise TraceError(problems[0])


def _fits(row: Row, block_tokens: int) -> bool:
    """Whether a row has an id for each block. A partial last block may have one or none."""
    return row.input_length // block_tokens <= len(row.hash_ids) <= -(-row.input_length // block_tokens)


def _read_rows(path: Path) -> Iterator[tuple[int, Row]]:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            content = content.decode("utf-16").encode()
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise TraceError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    decoder = msgspec.json.Decoder(Row, strict=False)
    for number, line in enumerate(content.splitlines(), start=1):
        line = line.removeprefix(codecs.BOM_UTF8).strip()
        if line:
            try:
                yield number, decoder.decode(line)
            except (ValueError, RecursionError) as error:
                form = "each line is a JSON object with timestamp, input_length, output_length and hash_ids"
                raise TraceError(f"{path}, line {number}: {error}; {form}") from None
