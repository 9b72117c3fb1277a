"""Drives an EngineCore by hand."""

from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.models import TOY_EOS, TOY_VOCAB_SIZE, toy_tokenizer
from warmroute_host.text_stream import Detokenizer
from warmroute_index.layout import Layout
from warmroute_proto.link.jobs import Sample, Sampling, Speeds, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import Scheduler, StepLimits
from warmroute_workers.core.engine_core import EngineCore
from warmroute_workers.core.ngram import NgramDrafter
from warmroute_workers.core.simulated import SimulatedRunner
from warmroute_workers.text.grammar import GrammarCompiler

DETOKENIZER = Detokenizer(toy_tokenizer())
GRAMMARS = GrammarCompiler(toy_tokenizer(), TOY_VOCAB_SIZE, [TOY_EOS])


def make_core(
    runner=None,
    *,
    blocks=256,
    block_tokens=16,
    step_tokens=512,
    prefix_caching=True,
    context_tokens=4096,
    detokenizer=DETOKENIZER,
    grammars=GRAMMARS,
    adapters=(),
    layout=None,
    budget=None,
    draft_tokens=0,
    ngrams=False,
    runs_ahead=None,
    make_loader=lambda cache: None,
):
    runner = runner or SimulatedRunner(TOY_VOCAB_SIZE, context_tokens, Speeds(), elapse=lambda _: None)
    layout = layout or Layout.full_attention(block_tokens)
    cache = CacheManager(layout, budget or Budget(blocks, (1,) * len(layout.groups)), prefix_caching=prefix_caching)
    if runs_ahead is None:
        runs_ahead = hasattr(runner, "limits") and runner.limits.runs_ahead
    limits = StepLimits(step_tokens, min(step_tokens, 16), runs_ahead)
    scheduler = Scheduler(cache, limits, draft_tokens, make_loader(cache))
    return EngineCore(
        scheduler, runner, detokenizer, grammars, adapters, ngrams=NgramDrafter(draft_tokens) if ngrams else None
    )


@dataclass
class Result:
    counts: list = field(default_factory=list)
    loaded_tokens: int | None = None
    samples: dict = field(default_factory=lambda: defaultdict(list))
    scores: dict = field(default_factory=lambda: defaultdict(list))
    prompt_scores: list = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    error: Exception | None = None
    ended: bool = False

    @property
    def cached_tokens(self):
        (count,) = self.counts
        return count

    @property
    def token_ids(self):
        return self.samples[0]


class Driver:
    def __init__(self, core):
        self.core = core
        self.results = []
        self.events = []

    def submit(
        self,
        prompt,
        max_tokens=1,
        *,
        n=1,
        samples=None,
        cache_key="",
        adapter="",
        score_from=None,
        generation_prompt_at=0,
        pull=None,
        **sampling,
    ):
        samples = samples or tuple(Sample(index) for index in range(n))
        submit = Submit(
            len(self.results),
            pack_ids(prompt),
            Sampling(max_tokens, **sampling),
            samples,
            cache_key,
            adapter,
            score_from,
            generation_prompt_at,
            pull=pull,
        )
        self.results.append(Result())
        self.core.submit(0, submit)
        return self.results[-1]

    def step(self):
        self.core.step()
        progress = self.core.take_progress()
        self.events += progress.events
        for _, update, ends_job in progress.outgoing:
            result = self.results[update.job_id]
            assert not result.ended
            result.ended, result.error = ends_job, update.error
            result.counts += [update.count.cached_tokens] if update.count else []
            if update.count:
                result.loaded_tokens = update.count.loaded_tokens
            assert not (update.prompt_scores and result.samples), "output overtook the prompt's scores"
            result.prompt_scores += update.prompt_scores
            for delta in update.deltas:
                assert len(delta.scores) in (0, len(delta.token_ids))
                result.scores[delta.sample] += delta.scores
                result.samples[delta.sample] += delta.token_ids
                result.text += delta.text
                result.finish_reason = delta.finish_reason
        return progress

    def finish(self):
        for _ in range(100_000):
            progress = self.step()
            if self.core.is_idle:
                break
        assert self.core.is_idle
        assert not progress.loads
        assert progress.gauges.pinned_tokens == 0

    def run(self, *arguments, **options):
        result = self.submit(*arguments, **options)
        self.finish()
        return result


def fail_next_step(core):
    run = core.runner.run

    def fail(_):
        core.runner.run = run
        raise MemoryError("no room for this step")

    core.runner.run = fail


class LongTokens:
    """A detokenizer for which each token is this many characters."""

    def __init__(self, characters):
        self._text = "x" * characters

    def __call__(self, token_ids):
        return self._text * len(token_ids)

    def decode_one(self, _token_id):
        return self._text
