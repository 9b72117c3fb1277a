"""Plain transformers, to compare the engine with."""

import warnings

import pytest
import torch
import transformers

from tests.support.engines import Driver, make_core
from warmroute_host.checkpoint import Checkpoint
from warmroute_workers.cache.budget import Budget
from warmroute_workers.config import NGRAM
from warmroute_workers.engine.runner import TorchRunner
from warmroute_workers.model_files.cache_layout import plan_cache


class Reference:
    def __init__(self, model, device, dtype="float32", adapter=None):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=getattr(torch, dtype), use_kernels=False
        ).to(device)
        self.model.generation_config.eos_token_id = None
        if adapter:
            import peft

            with warnings.catch_warnings(action="ignore"):  # PEFT remarks on Conv1D, tied weights and lm_head.
                self.model = peft.PeftModel.from_pretrained(self.model, adapter, torch_device=device)
        self._known = {}

    def greedy(self, prompt, tokens):
        key = (*prompt, tokens)
        if key not in self._known:
            ids = torch.tensor([prompt], device=self.model.device)
            output = self.model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, do_sample=False
            )
            self._known[key] = output[0, len(prompt) :].tolist()
        return self._known[key]

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids], device=self.model.device)).logits[0].float()

    def assert_greedy(self, prompt, result, tokens):
        """`result` must have been asked for two logprobs."""
        assert result.error is None
        assert len(result.token_ids) == len(result.scores[0]) == tokens
        assert result.token_ids == self.logits(prompt + result.token_ids)[len(prompt) - 1 : -1].argmax(dim=-1).tolist()
        self.assert_scores(result.scores[0], prompt + result.token_ids, 2)

    def assert_scores(self, scores, token_ids, top_count):
        """`scores` must be those of the last tokens of `token_ids`."""
        first = len(token_ids) - len(scores)
        rows = self.logits(token_ids).log_softmax(dim=-1)[first - 1 : -1].cpu()
        assert scores
        for score, token, row in zip(scores, token_ids[first:], rows, strict=True):
            listed = [logprob for _, logprob in score.top]
            assert score.logprob == pytest.approx(row[token].item(), abs=1e-3)
            assert listed == pytest.approx(row.topk(top_count).values.tolist(), abs=1e-3)
            assert listed == pytest.approx([row[token].item() for token, _ in score.top], abs=1e-3)


def load_runner(config):
    checkpoint = Checkpoint.open(config.model, weights=True)
    return TorchRunner(checkpoint, config, plan_cache(checkpoint, config))


class Rig:
    """A loaded model, for as many empty caches as a test wants."""

    def __init__(self, config):
        self.config, self.runner = config, load_runner(config)
        self.layout = plan_cache(Checkpoint.open(config.model), config).layout
        self.verified = []
        """For each chunk with drafts since the last `driver`: how many it had, and the tokens that came of it."""
        run = self.runner.run

        def record(chunks):
            outputs = run(chunks)
            self.verified += [(len(c.drafts), output) for c, output in zip(chunks, outputs, strict=True) if c.drafts]
            return outputs

        self.runner.run = record

    def driver(self, cache_tokens=None, step_tokens=512):
        """Its memory is all NaN, which shows any read of what the sequence has not written."""
        self.runner._pages.memory.view(torch.int16).fill_(-1)
        self.verified = []
        budget = Budget.for_tokens(
            self.layout, self.runner.budget.block_pages, cache_tokens or self.config.cache_tokens
        )
        drafting = {
            "draft_tokens": self.config.draft_tokens * bool(self.config.draft),
            "ngrams": self.config.draft == NGRAM,
        }
        return Driver(make_core(self.runner, layout=self.layout, budget=budget, step_tokens=step_tokens, **drafting))
