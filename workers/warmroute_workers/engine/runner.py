"""Runs one step of the model: packs the chunks into one row, scores prompts, and draws the next tokens."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.layout import Layout
from warmroute_index.members import Capability
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine.block_copies import BlockCopies
from warmroute_workers.engine.eagle.drafter import Drafter
from warmroute_workers.engine.eagle.files import open_head
from warmroute_workers.engine.eagle.head import load_head
from warmroute_workers.engine.forward import Forward
from warmroute_workers.engine.gpu.support import has_gpu_kernels
from warmroute_workers.engine.gpu.tables import table_columns
from warmroute_workers.engine.model import load_model
from warmroute_workers.engine.pages import Geometry, LayerSizes, Pages
from warmroute_workers.engine.picker import Picker
from warmroute_workers.engine.readout import Readout
from warmroute_workers.engine.run_ahead import RunAhead
from warmroute_workers.model_files.adapters import AdapterFiles
from warmroute_workers.model_files.cache_layout import CachePlan

# A long step stalls every stream on the worker, and a CPU is at full speed well before 512 tokens.
_LIMITS = {"cpu": StepLimits(tokens=512, sequences=64), "cuda": StepLimits(tokens=2048, sequences=256)}

# A CPU should attend to gathered KV while it is still in the processor's cache. A GPU wants few, large calls.
_GATHER_BYTES = {"cpu": 4 * 2**20, "cuda": 512 * 2**20}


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
        self.vocab_size = checkpoint.vocab_size
        self.context_tokens = checkpoint.context_tokens

        with devices.selected(self.device):
            self._load(checkpoint, config, plan, adapters)

    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        with devices.selected(self.device), torch.inference_mode():
            return (self.limits.runs_ahead and self._ahead.run(chunks)) or self._run_to_end(chunks)

    def _run_to_end(self, chunks: list[Chunk]) -> list[list[int]]:
        upload = self.forward.upload
        token_ids = [token for c in chunks for token in (*c.sequence.token_ids[c.start : c.end], *c.drafts)]
        planned = self.forward.plan(chunks, token_ids)
        copies = [upload.add(np.array(pair, np.int64)) for chunk in chunks for pair in chunk.copies]
        # `_step_bytes` has made room for the logits of a full batch.
        readout = Readout(chunks, self._model, self._picker, upload, slice_rows=self.limits.sequences)
        upload.send()

        for sources, targets in copies:
            self._pages.copy(sources, targets)
        hidden = planned.run()
        outputs = readout.run(hidden.last)
        planned.settle([chunk.end + len(output[1:]) for chunk, output in zip(chunks, outputs, strict=True)])
        if self._drafter:
            self._drafter.follow(chunks, hidden, outputs)
        if self.device.type == "cuda" and not any(outputs):
            torch.cuda.synchronize(self.device)  # A step that samples nothing would be timed as instant.
        return outputs

    def _load(
        self, checkpoint: Checkpoint, config: EngineConfig, plan: CachePlan, adapters: Iterable[AdapterFiles]
    ) -> None:
        # A head that does not fit should not wait for the model to load.
        layers = len(plan.layer_groups)
        dtype = devices.choose_dtype(config.dtype, self.device, checkpoint)
        head_files = open_head(config.draft, checkpoint, layers) if config.has_draft_head else None
        model = self._model = load_model(
            checkpoint, self.device, dtype, adapters, head_files.taps if head_files else ()
        )
        head = load_head(head_files, model, layers) if head_files else None

        self._sizes = LayerSizes(model.kv_shape, model.decoder.state_floats, head.kv_shapes if head else ())
        geometry = Geometry(plan, self._sizes, dtype)
        self.budget = self._budget(config, plan.layout, geometry)
        self._pages = Pages(geometry, self.budget.total_pages, self.device, _GATHER_BYTES[self.device.type])
        if config.cache_tokens:  # A size that was asked for is taken now, not page by page under load.
            self._pages.memory.zero_()

        self.memory = BlockCopies(self._pages, head_files.digest if head_files else "")
        self.forward = Forward(model, self._pages)
        if has_gpu_kernels(self.device):
            self._use_kernels(config, plan.layout)
        self._picker = Picker(self.forward.upload, self.vocab_size)
        self._ahead = RunAhead(model, self.forward, self._picker)
        drafting = (plan.layout.draft_mode, config.draft_tokens)
        self._drafter = head and Drafter(head, self.forward, self._picker, model.lora, *drafting)

    def _use_kernels(self, config: EngineConfig, layout: Layout) -> None:
        from warmroute_workers.engine.gpu.forward import KernelForward
        from warmroute_workers.engine.gpu.rehearsal import rehearse

        longest_tokens = min(self.context_tokens, self.budget.tokens(layout))
        self.forward = KernelForward(self._model, self._pages, self.limits.sequences, longest_tokens)
        cache = CacheManager(layout, self.budget, prefix_caching=False)
        try:
            rehearse(self.forward, cache, self.limits, self.vocab_size, longest_tokens)
        except Exception as error:
            raise StartError(f"model {config.model!r} does not run on {self.device}: {one_line(error)}") from error
        # Drafts depend on the token before, and a state's saves are planned one step at a time.
        self.limits = replace(self.limits, runs_ahead=not config.draft and not self._pages.geometry.state_layers)

    def _budget(self, config: EngineConfig, layout: Layout, geometry: Geometry) -> Budget:
        if config.cache_tokens is None:
            spare = devices.default_cache_bytes(self.device, config.memory_share, self._step_bytes(config, geometry))
            budget = Budget(spare // geometry.page_bytes, geometry.block_pages)
            if budget.tokens(layout) < 1:
                raise StartError(f"{self.device} has no memory left for a KV cache once the model is loaded")
            return budget
        budget = Budget.for_tokens(layout, geometry.block_pages, config.cache_tokens)
        needed = budget.total_pages * geometry.page_bytes
        free = devices.free_bytes(self.device)
        if needed > free:
            raise StartError(
                f"--kv-cache-tokens {config.cache_tokens} needs {needed / 2**30:.1f} GiB, "
                f"but {self.device} has {free / 2**30:.1f} GiB free"
            )
        return budget

    def _step_bytes(self, config: EngineConfig, geometry: Geometry) -> int:
        """An upper estimate of what the largest step needs beside the weights and the cache."""
        item_bytes, float_bytes = geometry.dtype.itemsize, torch.float32.itemsize
        drafts = config.draft_tokens if config.draft else 0
        activations = 6 * self.limits.tokens * self._model.widest_activation * item_bytes
        logits = 4 * (1 + drafts) * self.limits.sequences * self.vocab_size * float_bytes
        # Until its drafts are verified, a chunk keeps the inputs of every recurrent layer.
        records = len(geometry.state_layers) * activations // 2 if drafts else 0
        masks = len(geometry.groups) * self.limits.tokens * self.context_tokens * (item_bytes + 2)
        gathered = 2 * (_GATHER_BYTES[self.device.type] + self.context_tokens * geometry.slot_bytes)
        if not has_gpu_kernels(self.device):
            states = 6 * self.limits.sequences * geometry.state_floats * float_bytes
            return activations + logits + records + masks + gathered + states
        tables = self.limits.sequences * sum(table_columns(geometry, self.context_tokens)) * torch.int32.itemsize
        has_portable_head = any(shape != geometry.kv_shape for shape in self._sizes.draft_shapes)
        return activations + logits + records + tables + (masks + gathered if has_portable_head else 0)
