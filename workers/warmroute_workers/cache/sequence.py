"""One sample of one prompt, from submission to its last token."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from warmroute_index.hashing import ROOT, Encoding, chain
from warmroute_index.layout import Layout
from warmroute_proto.link.jobs import Pull, Sampling, Score
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.pool import Block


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
    block_tables: list[list[Block]] = field(default_factory=list)
    """For each cache group, the blocks that hold this sequence's KV. Empty while it waits.

    A block that has left its window is `()`. A recurrent group has one block: the state after `computed_tokens`,
    which is undefined while that is 0.
    """
    unchanged_blocks: int = 0
    """How many blocks at the front of each table are as a runner last copied them. The runner raises this."""
    computed_tokens: int = 0
    """How many tokens have KV in those blocks, whether it came from the cache or from running them."""
    cached_tokens: int | None = None
    """The hit at first admission. Preemption does not change it."""
    loaded_tokens: int = 0
    """How far loads have raised its hit."""
    pull: Pull | None = None
    """The peer to ask for its prefix. None once it has been asked."""
    adapter: str = ""
    """The digest of its adapter, which `encoding` covers too."""
    draws_tokens: bool = True
    """False if only its prompt is to run."""
    allowed_tokens: bytes | None = None
    """Under a grammar, a little-endian bit mask of the ids that may be drawn next."""
    score_from: int | None = None
    """The first prompt position that has yet to be scored, if there is one."""
    scorer: "Sequence | None" = None
    """The sibling that scores the prompt for this sequence too."""
    prompt_scores: list[Score] = field(default_factory=list)
    """Those not yet sent. The runner adds to them."""
    scores: list[Score] = field(default_factory=list)
    """For the output tokens not yet sent, if logprobs were asked for. The runner adds to them."""
    longest_tokens: int = 0
    """The length at which its output must end."""
    draft_ids: tuple[int, ...] = ()
    """A guess at the tokens after `token_ids`, for the next step to verify."""
    generation_prompt_at: int = 0
    """Where a chat's generation prompt starts, or 0."""
    copies: tuple[tuple[Block, Block], ...] = ()
    """Cached blocks, each with the sequence's own block that its first step must copy it to."""
    resume_positions: set[int] = field(default_factory=set)
    """This and the next three are `Retention`'s."""
    admitted_hit: int = 0
    latest_position: int = 0
    saved_states: dict[int, dict[int, Block]] = field(default_factory=dict)
    """By position, then by cache group."""

    @property
    def output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_tokens

    @property
    def hit_rule_tokens(self) -> int:
        """The prompt length to give the hit rule. A score needs the logits of the token before it."""
        return len(self.token_ids) if self.score_from is None else self.score_from

    @property
    def has_penalties(self) -> bool:
        sampling = self.sampling
        return bool(sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1)

    @property
    def draws_by_output(self) -> bool:
        """Whether the host must have seen a token before the next can be drawn, as under a grammar or a penalty."""
        return self.has_penalties or bool(self.sampling.grammar)

    @property
    def awaits_scorer(self) -> bool:
        return self.scorer is not None and self.scorer.score_from is not None

    def add_prompt_scores(self, scores: list[Score]) -> None:
        assert self.score_from is not None
        self.prompt_scores += scores
        position = self.score_from + len(scores)
        self.score_from = position if position < self.prompt_tokens else None

    def extend_digests(self, layout: Layout) -> None:
        unit = layout.hash_unit_tokens
        hashed_tokens = len(self.digests) * unit
        if len(self.token_ids) >= hashed_tokens + unit:
            parent = self.digests[-1] if self.digests else ROOT
            rest = pack_ids(self.token_ids[hashed_tokens:])
            self.digests += chain(rest, self.encoding, unit, layout.lookahead_tokens, parent)


class Chunk(NamedTuple):
    """The tokens from `start` up to `end` that a sequence runs in one step."""

    sequence: Sequence
    start: int
    end: int
    drafts: tuple[int, ...] = ()
    """Guessed tokens that run after those. Only a chunk that draws a token has any."""
    reserved_end: int = 0
    """How many tokens the attention groups have slots for, at least. A draft head writes ahead of the step."""
    copies: tuple[tuple[Block, Block], ...] = ()
    """Blocks to copy before the step: source, then target."""
    saves: tuple[tuple[int, Block], ...] = ()
    """Ascending positions, each with the block for the recurrent state after that many tokens."""
    is_followed: bool = False
    """Whether the runner may start on the sequence's next token at once. See the scheduler's *promise*."""

    @property
    def tokens(self) -> int:
        return self.end - self.start + len(self.drafts)

    @property
    def reaches_end(self) -> bool:
        """Ask before the step's token is appended."""
        return self.end == len(self.sequence.token_ids)

    @property
    def draws_token(self) -> bool:
        """Whether the step draws a token for the sequence. Ask before that token is appended."""
        return self.reaches_end and self.sequence.draws_tokens

    @property
    def scored_positions(self) -> range:
        """The prompt positions, still without a score, that this chunk's logits predict."""
        sequence = self.sequence
        if sequence.score_from is None:
            return range(0)
        return range(sequence.score_from, min(self.end + 1, sequence.prompt_tokens))


def count_tokens(chunks: Iterable[Chunk]) -> int:
    return sum(chunk.tokens for chunk in chunks)
