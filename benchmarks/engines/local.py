"""The contenders that run in the benchmark's own process."""

from collections.abc import Callable
from typing import Protocol

import torch
import transformers

from warmroute_proto.link.jobs import Sampling, Submit
from warmroute_proto.token_ids import pack_ids
from warmroute_workers.core.engine_core import EngineCore

OWNER = 0
Clock = Callable[[], float]
Prompts = list[list[int]]


class Contender(Protocol):
    def prefill(self, prompts: Prompts, shared_tokens: int = 0) -> float:
        """Drop all earlier sequences, and return the seconds until each of these has a first token."""

    def decode(self, steps: int) -> float:
        """The seconds that one greedy token for every sequence takes, on average."""


class Ours:
    """Through the engine's whole step: scheduling, the model, sampling and detokenizing."""

    def __init__(self, core: EngineCore, clock: Clock) -> None:
        self.core, self.clock = core, clock

    def prefill(self, prompts: Prompts, shared_tokens: int = 0, **sampling: float) -> float:
        self.core.cancel_all(OWNER)
        started = self.clock()
        for job_id, prompt in enumerate(prompts):
            self.core.submit(OWNER, Submit(job_id, pack_ids(prompt), Sampling(max_tokens=10**6, **sampling)))
        while self.core.take_progress().loads[OWNER].prefill_tokens:
            self.core.step()
        self.sequences = len(prompts)
        return self.clock() - started

    def decode(self, steps: int) -> float:
        started = self.clock()
        for _ in range(steps):
            self.core.step()
            progress = self.core.take_progress()
        seconds = self.clock() - started
        assert (progress.loads[OWNER].sequences, progress.gauges.preemptions) == (self.sequences, 0)
        return seconds / steps

    def generate(self, prompts: Prompts, tokens: int) -> float:
        self.core.cancel_all(OWNER)
        started = self.clock()
        for job_id, prompt in enumerate(prompts):
            self.core.submit(OWNER, Submit(job_id, pack_ids(prompt), Sampling(max_tokens=tokens)))
        while not self.core.is_idle:
            self.core.step()
            assert not any(outgoing.update.error for outgoing in self.core.take_progress().outgoing)
        return self.clock() - started


class Transformers:
    """The least that transformers needs: forward calls with its own cache, without `generate`'s overhead."""

    def __init__(self, model: str, device: str, dtype: str, clock: Clock) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=getattr(torch, dtype), device_map=device, use_kernels=False
        )
        self.model.generation_config.eos_token_id = None
        self.clock = clock

    @torch.inference_mode()
    def prefill(self, prompts: Prompts, shared_tokens: int = 0) -> float:
        self.cache, started = None, self.clock()
        token_ids = torch.tensor(prompts, device=self.model.device)
        if shared_tokens:
            self._forward(token_ids[:1, :shared_tokens])
            self.cache.batch_repeat_interleave(len(prompts))
        self._forward(token_ids[:, shared_tokens:])
        return self.clock() - started

    @torch.inference_mode()
    def decode(self, steps: int) -> float:
        started = self.clock()
        for _ in range(steps):
            self._forward(self.tokens)
        return (self.clock() - started) / steps

    def generate(self, prompts: Prompts, tokens: int) -> float:
        started, token_ids = self.clock(), torch.tensor(prompts, device=self.model.device)
        mask = torch.ones_like(token_ids)
        self.model.generate(input_ids=token_ids, attention_mask=mask, max_new_tokens=tokens, do_sample=False).tolist()
        return self.clock() - started

    @torch.inference_mode()
    def score(self, prompt: list[int], output: list[int]) -> list[float]:
        """The logprob of each token of `output`."""
        token_ids = torch.tensor([prompt + output[:-1]], device=self.model.device)
        logits = self.model(token_ids, use_cache=False, logits_to_keep=len(output)).logits[0]
        return logits.float().log_softmax(dim=-1)[range(len(output)), output].tolist()

    def _forward(self, token_ids: torch.Tensor) -> None:
        output = self.model(token_ids, cache=self.cache, use_cache=True, logits_to_keep=1)
        self.cache, self.tokens = output.cache, output.logits.argmax(dim=-1)
        self.tokens.tolist()


class BandwidthLimit:
    """Reads as many bytes as a decode step must, and does nothing else: the weights in 16 bits, and each context."""

    def __init__(self, model: transformers.PreTrainedModel, clock: Clock) -> None:
        config, self.clock = model.config, clock
        self.weight_bytes = 2 * model.num_parameters()
        self.token_bytes = (
            2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize
        )

    def prefill(self, prompts: Prompts, shared_tokens: int = 0) -> float:
        tokens = shared_tokens + sum(len(prompt) - shared_tokens for prompt in prompts)
        self.memory = torch.ones((self.weight_bytes + tokens * self.token_bytes) // 4096, 1024)
        return 0.0

    def decode(self, steps: int) -> float:
        """By the faster of two ways to read, since one core needs several streams to fill its share of the bus."""
        seconds = []
        for read in (self.memory.sum, lambda: self.memory @ self.memory[0]) * 2:
            started = self.clock()
            read()
            seconds.append(self.clock() - started)
        return min(seconds)
