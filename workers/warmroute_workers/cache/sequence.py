"""One sample of one prompt, from submission to its last token."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from warmroute_index.hashing import ROOT, Encoding, chain
from warmroute_index.layout import Layout
from warmroute_proto.jobs import Sampling
from warmroute_proto.token_ids import pack_ids


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    token_ids: list[int]
    """The prompt, then the output so far."""
    prompt_tokens: int
    encoding: Encoding
    sampling: Sampling
    sample: int = 0
    digests: list[bytes] = field(default_factory=list)
    """The hash chain of `token_ids`, as far as `extend_digests` has taken it."""
    block_tables: list[list[int]] = field(default_factory=list)
    """For each cache group, the blocks that hold this sequence's KV. Empty while it waits."""
    computed_tokens: int = 0
    """How many tokens have KV in those blocks, whether it came from the cache or from running them."""
    cached_tokens: int | None = None
    """The hit at first admission. Preemption does not change it."""

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_tokens

    def extend_digests(self, layout: Layout) -> None:
        unit = layout.hash_unit_tokens
        hashed_tokens = len(self.digests) * unit
        if len(self.token_ids) >= hashed_tokens + unit:
            parent = self.digests[-1] if self.digests else ROOT
            rest = pack_ids(self.token_ids[hashed_tokens:])
            self.digests += chain(rest, self.encoding, unit, layout.lookahead_tokens, parent)


@dataclass(frozen=True, slots=True)
class Chunk:
    """The tokens from `start` up to `end` that a sequence runs in one step."""

    sequence: Sequence
    start: int
    end: int

    @property
    def reaches_end(self) -> bool:
        """Whether the step draws a token for the sequence. Ask before that token is appended."""
        return self.end == len(self.sequence.token_ids)


def count_tokens(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.end - chunk.start for chunk in chunks)
