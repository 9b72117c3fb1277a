"""What has been delivered of one prompt, over all its attempts, and so what is left to run.

    prompt ids                 delivered ids       still to come
    [ ...................... ][ ............... ][ . . . . . . . ]  up to max_tokens
    '--- the next worker computes or finds these ---'

The count of cached tokens is pending, unknown or a number. Only a worker's first report settles it, for good.
"""

from array import array

from msgspec import Struct
from msgspec.structs import replace

from warmroute_proto.link.jobs import Count, Sample, Update
from warmroute_proto.replies import PromptUsage
from warmroute_proto.token_ids import count_ids, pack_ids
from warmroute_router.placement.offers import Offer
from warmroute_router.request import Prompt

_READ_THE_OUTPUT = {
    **dict.fromkeys(("structured_outputs", "response_format"), "enforced output"),
    **{name: name for name in ("bad_words", "repetition_detection", "thinking_token_budget", "vllm_xargs")},
}
"""Server fields whose effect depends on the output so far, and what errors call them."""


class Remainder(Struct, frozen=True):
    prompt: Prompt
    samples: tuple[Sample, ...]
    """Those that have not finished."""
    starts_over: bool = False
    """Whether all work so far would be lost."""

    @property
    def delivered_tokens(self) -> int:
        return max([count_ids(sample.delivered) for sample in self.samples])


class CannotResume(Struct, frozen=True):
    reason: str


class Delivery:
    def __init__(self, prompt: Prompt) -> None:
        self.completion_tokens = 0
        self.is_reported = False
        """Whether a worker's report has settled the count."""
        self._prompt = prompt
        self._offer: Offer | None = None  # That of the attempt which the count is from.
        self._count: Count | None = None
        self._is_on_server = False
        self._scores = 0
        self._unfinished = prompt.samples
        self._delivered: list[array[int] | None] = [array("I") for _ in range(prompt.samples)]  # None once finished.

    @property
    def usage(self) -> PromptUsage:
        assert self._offer is not None
        count = self._count or Count(None)
        name = self._offer.worker.member.name
        return PromptUsage(
            self._prompt.tokens, count.cached_tokens, self._offer.known_tokens, name, count.loaded_tokens
        )

    @property
    def saved_seconds(self) -> float:
        if self._offer is None or self._count is None:
            return 0.0
        return self._offer.worker.prefill_seconds(self._count.cached_tokens or 0)

    def begin(self, offer: Offer) -> None:
        self._is_on_server = offer.worker.member.forwards
        if self._count is None and self.completion_tokens:
            self._count = Count(None)  # A resumed attempt's hit says nothing about the prefill that was paid for.
        if self._count is None:
            self._offer = offer

    def report(self, count: Count) -> bool:
        """Returns whether this report settled the count."""
        if self._count is not None:
            return False
        self._count = count
        self.is_reported = True
        return True

    def has_started(self, *, is_cut_off: bool) -> bool:
        """A server says nothing during a prefill, so there a prompt whose caller has left counts once it was sent."""
        return self.is_reported or self.completion_tokens > 0 or (is_cut_off and self._is_on_server)

    def take(self, update: Update) -> bool:
        """Returns whether every sample has finished."""
        self._scores += len(update.prompt_scores)
        for delta in update.deltas:
            self.completion_tokens += len(delta.token_ids)
            delivered = self._delivered[delta.sample]
            assert delivered is not None
            delivered.extend(delta.token_ids)
            if delta.finish_reason:
                self._delivered[delta.sample] = None
                self._unfinished -= 1
        return not self._unfinished

    def remainder(self) -> Remainder | CannotResume:
        prompt = self._prompt
        bar = self._is_on_server and _bar_to_resuming_on_a_server(prompt)
        if bar and any(self._delivered):
            return CannotResume(
                f"its worker was lost in mid-stream, and vLLM cannot resume a request with {bar} exactly"
            )
        if prompt.score_from is not None:
            prompt = replace(prompt, score_from=prompt.score_from + self._scores)
        unfinished = [(sample, ids) for sample, ids in enumerate(self._delivered) if ids is not None]
        samples = [Sample(sample, pack_ids(ids) if ids else b"") for sample, ids in unfinished]
        return Remainder(prompt, tuple(samples))


def _bar_to_resuming_on_a_server(prompt: Prompt) -> str | None:
    """A server carries on from delivered tokens only as from a longer prompt, which these settings would notice."""
    sampling = prompt.sampling
    if prompt.is_seeded and sampling.temperature:
        return "a seed"
    if sampling.presence_penalty or sampling.frequency_penalty:
        return "penalties"
    if prompt.has_server_text and sampling.stop:  # The server keeps text back, and not its tokens.
        return "stop strings, and no tokenizer.json,"
    if sampling.grammar:
        return "enforced output"
    return next((_READ_THE_OUTPUT[name] for name, _ in sampling.server_fields if name in _READ_THE_OUTPUT), None)
