"""Runs one step of the model: packs the chunks into one row, scores prompts, and draws the next tokens."""

from collections.abc import Iterable
from itertools import accumulate

import torch

from warmroute_index.members import Capability
from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_workers.adapters import AdapterFiles
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk, Sequence
from warmroute_workers.cache_layout import CachePlan
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine.attention import KvCache, PagedStep
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.model import load_model
from warmroute_workers.engine.penalties import Penalties
from warmroute_workers.engine.sampler import sample

# A long step stalls every stream on the worker, and a CPU is at full speed well before 512 tokens.
_LIMITS = {"cpu": StepLimits(tokens=512, sequences=64), "cuda": StepLimits(tokens=2048, sequences=256)}

# A CPU should attend to gathered KV while it is still in the processor's cache. A GPU wants few, large calls.
_GATHER_BYTES = {"cpu": 4 * 2**20, "cuda": 512 * 2**20}

# The kernel computes what a mask hides too, so short tiles of queries waste less.
_TILE_TOKENS = {"cpu": 256, "cuda": 2048}


class TorchRunner:
    capabilities: frozenset[str] = frozenset({Capability.LOGPROBS.value, Capability.GRAMMAR.value})

    def __init__(
        self, checkpoint: Checkpoint, config: EngineConfig, plan: CachePlan, adapters: Iterable[AdapterFiles] = ()
    ) -> None:
        """Load the model and allocate its cache. Raises StartError."""
        if config.threads:
            torch.set_num_threads(config.threads)
        self.device = devices.choose_device(config.device)
        # Some GPUs prefer cuDNN's attention, which compiles again for each context length, so at every step.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.limits = _LIMITS[self.device.type]
        self._dtype = devices.choose_dtype(config.dtype, self.device, checkpoint)
        self._model = load_model(checkpoint, self.device, self._dtype, adapters)
        self._penalties = Penalties()
        self.vocab_size = checkpoint.vocab_size
        self.context_tokens = checkpoint.context_tokens

        slot_shape = (2, self._model.kv_heads, self._model.head_dimensions)
        self._slot_bytes = torch.Size(slot_shape).numel() * self._dtype.itemsize
        self.budget = Budget(self._count_blocks(config), (1,) * len(plan.layout.groups))
        shape = (self._model.layers, self.budget.total_pages * config.block_tokens, *slot_shape)
        storage = devices.allocate(shape, self._dtype, self.device)
        gather_slots = max(1, _GATHER_BYTES[self.device.type] // self._slot_bytes)
        self._cache = KvCache(storage, config.block_tokens, gather_slots, _TILE_TOKENS[self.device.type])

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        drawing = [chunk.sequence for chunk in chunks if chunk.draws_token]
        with torch.inference_mode():
            logits = self.logits(chunks)
            tokens = iter(self._draw(logits, drawing) if drawing else [])
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A step that samples nothing would be timed as instant.
        return [[next(tokens)] if chunk.draws_token else [] for chunk in chunks]

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Write the chunks' KV, score their prompts, and return a row for each chunk that draws a token."""
        token_ids = [token for chunk in chunks for token in chunk.sequence.token_ids[chunk.start : chunk.end]]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        inputs = torch.tensor([token_ids, positions], device=self.device)
        self._model.lora.assign((chunk.sequence.adapter, chunk.end - chunk.start) for chunk in chunks)
        hidden = self._model.decoder(inputs[0], inputs[1], PagedStep(self._cache, chunks))
        rows = []
        for chunk, row_end in zip(chunks, accumulate(chunk.end - chunk.start for chunk in chunks), strict=True):
            if chunk.sequence.score_from is not None:
                self._score_prompt(chunk, hidden[row_end - (chunk.end - chunk.start) : row_end])
            if chunk.draws_token:
                rows.append(row_end - 1)
        self._model.lora.assign((chunk.sequence.adapter, 1) for chunk in chunks if chunk.draws_token)
        logits: torch.Tensor = self._model.head(hidden[rows]) if rows else hidden.new_empty((0, self.vocab_size))
        return logits

    def _score_prompt(self, chunk: Chunk, hidden: torch.Tensor) -> None:
        """In slices no larger than a full batch of draws, which `_step_bytes` has made room for."""
        sequence, positions = chunk.sequence, chunk.scored_positions
        for start in positions[:: self.limits.sequences]:
            end = min(start + self.limits.sequences, positions.stop)
            self._model.lora.assign([(sequence.adapter, end - start)])
            logits = self._model.head(hidden[start - 1 - chunk.start : end - 1 - chunk.start])
            top_counts = [sequence.sampling.logprobs or 0] * (end - start)
            sequence.add_prompt_scores(score(logits, sequence.token_ids[start:end], top_counts))

    def _draw(self, logits: torch.Tensor, sequences: list[Sequence]) -> list[int]:
        tokens = sample(self._penalties.apply(logits, sequences), sequences)
        if rows := [row for row, sequence in enumerate(sequences) if sequence.sampling.logprobs is not None]:
            top_counts = [sequences[row].sampling.logprobs or 0 for row in rows]
            scores = score(logits[rows], [tokens[row] for row in rows], top_counts)
            for row, token_score in zip(rows, scores, strict=True):
                sequences[row].scores.append(token_score)
        return tokens

    def _count_blocks(self, config: EngineConfig) -> int:
        block_bytes = self._slot_bytes * self._model.layers * config.block_tokens
        if config.cache_tokens is None:
            blocks = devices.default_cache_bytes(self.device, config.memory_share, self._step_bytes()) // block_bytes
            if blocks < 1:
                raise StartError(f"{self.device} has no memory left for a KV cache once the model is loaded")
            return blocks
        blocks, free = config.cache_tokens // config.block_tokens, devices.free_bytes(self.device)
        if blocks * block_bytes > free:
            raise StartError(
                f"--kv-cache-tokens {config.cache_tokens} needs {blocks * block_bytes / 2**30:.1f} GiB, "
                f"but {self.device} has {free / 2**30:.1f} GiB free"
            )
        return blocks

    def _step_bytes(self) -> int:
        """An upper estimate of what the largest step needs beside the weights and the cache."""
        activations = 6 * self.limits.tokens * self._model.widest_activation * self._dtype.itemsize
        mask = self.limits.tokens * self.context_tokens * (self._dtype.itemsize + 2)
        gathered = _GATHER_BYTES[self.device.type] + self.context_tokens * self._slot_bytes
        logits = 4 * self.limits.sequences * self.vocab_size * torch.float32.itemsize
        return activations + mask + gathered + logits
