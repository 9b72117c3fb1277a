"""Runs one step of the model: packs the chunks into one row, and samples where a chunk reaches its end."""

from itertools import accumulate

import torch

from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine.attention import KvCache, PagedStep
from warmroute_workers.engine.model import load_model
from warmroute_workers.engine.sampler import sample

# A long step stalls every stream on the worker, and a CPU is at full speed well before 512 tokens.
_LIMITS = {"cpu": StepLimits(tokens=512, sequences=64), "cuda": StepLimits(tokens=2048, sequences=256)}

# A CPU should attend to gathered KV while it is still in the processor's cache. A GPU wants few, large calls.
_GATHER_BYTES = {"cpu": 4 * 2**20, "cuda": 512 * 2**20}

# The kernel computes what a mask hides too, so short tiles of queries waste less.
_TILE_TOKENS = {"cpu": 256, "cuda": 2048}


class TorchRunner:
    def __init__(self, checkpoint: Checkpoint, config: EngineConfig) -> None:
        """Load the model and allocate its cache. Raises StartError."""
        if config.threads:
            torch.set_num_threads(config.threads)
        self.device = devices.choose_device(config.device)
        self.limits = _LIMITS[self.device.type]
        self._dtype = devices.choose_dtype(config.dtype, self.device, checkpoint)
        self._model = load_model(checkpoint, self.device, self._dtype)
        self.vocab_size = checkpoint.vocab_size
        self.context_tokens = checkpoint.context_tokens

        slot_shape = (2, self._model.kv_heads, self._model.head_dimensions)
        self._slot_bytes = torch.Size(slot_shape).numel() * self._dtype.itemsize
        self.total_blocks = self._count_blocks(config)
        shape = (self._model.layers, self.total_blocks * config.block_tokens, *slot_shape)
        storage = devices.allocate(shape, self._dtype, self.device)
        gather_slots = max(1, _GATHER_BYTES[self.device.type] // self._slot_bytes)
        self._cache = KvCache(storage, config.block_tokens, gather_slots, _TILE_TOKENS[self.device.type])

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        sampled = [chunk.sequence for chunk in chunks if chunk.reaches_end]
        with torch.inference_mode():
            logits = self.logits(chunks)
            tokens = iter(sample(logits, sampled) if sampled else [])
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A step that samples nothing would be timed as instant.
        return [[next(tokens)] if chunk.reaches_end else [] for chunk in chunks]

    @torch.inference_mode()
    def logits(self, chunks: list[Chunk]) -> torch.Tensor:
        """Write the chunks' KV, and return a row for each chunk that reaches the end of its sequence."""
        token_ids = [token for chunk in chunks for token in chunk.sequence.token_ids[chunk.start : chunk.end]]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        inputs = torch.tensor([token_ids, positions], device=self.device)
        hidden = self._model.decoder(inputs[0], inputs[1], PagedStep(self._cache, chunks))
        row_ends = accumulate(chunk.end - chunk.start for chunk in chunks)
        rows = [end - 1 for chunk, end in zip(chunks, row_ends, strict=True) if chunk.reaches_end]
        logits: torch.Tensor = self._model.head(hidden[rows]) if rows else hidden.new_empty((0, self.vocab_size))
        return logits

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
