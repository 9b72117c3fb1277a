"""Runs one step of the model: packs the chunks into one row, scores prompts, and draws the next tokens."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

import torch

from warmroute_index.layout import Layout
from warmroute_index.members import Capability
from warmroute_proto.checkpoint import Checkpoint
from warmroute_proto.errors import StartError
from warmroute_proto.jobs import Score
from warmroute_workers.adapters import AdapterFiles
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.scheduler import StepLimits
from warmroute_workers.cache.sequence import Chunk
from warmroute_workers.cache_layout import CachePlan
from warmroute_workers.config import EngineConfig
from warmroute_workers.engine import device as devices
from warmroute_workers.engine.attention import PagedStep, Planner
from warmroute_workers.engine.decoders import Hidden
from warmroute_workers.engine.eagle.drafter import Drafter
from warmroute_workers.engine.eagle.files import open_head
from warmroute_workers.engine.eagle.head import load_head
from warmroute_workers.engine.host_copy import HostCopy
from warmroute_workers.engine.logprobs import score
from warmroute_workers.engine.model import load_model
from warmroute_workers.engine.pages import Geometry, LayerSizes, Pages
from warmroute_workers.engine.picker import Picker
from warmroute_workers.engine.spans import Span
from warmroute_workers.engine.states import StateStep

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

        # A head that does not fit should not wait for the model to load.
        layers, dtype = len(plan.layer_groups), devices.choose_dtype(config.dtype, self.device, checkpoint)
        head_files = open_head(config.draft, checkpoint, layers) if config.has_draft_head else None
        model = self._model = load_model(
            checkpoint, self.device, dtype, adapters, head_files.taps if head_files else ()
        )
        head = load_head(head_files, model, layers) if head_files else None
        self._host = HostCopy()
        self._picker = Picker(self._host)

        sizes = LayerSizes(model.kv_shape, model.decoder.state_floats, head.kv_shapes if head else ())
        geometry = Geometry(plan, sizes, dtype)
        self.budget = self._budget(config, plan.layout, geometry)
        self._pages = Pages(geometry, self.budget.total_pages, self.device, _GATHER_BYTES[self.device.type])
        if config.cache_tokens:  # A size that was asked for is taken now, not page by page under load.
            self._pages.memory.zero_()
        self.planner = Planner(self._pages)
        self._drafter = head and Drafter(head, self.planner, model.lora, plan.layout.draft_mode, config.draft_tokens)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> list[list[int]]:
        for chunk in chunks:
            for source, target in chunk.copies:
                self._pages.copy(source, target)
        states = StateStep(self._pages, chunks)
        hidden = self._forward(chunks, states)
        outputs = self._read_out(chunks, hidden.last)
        states.settle([chunk.end + len(output[1:]) for chunk, output in zip(chunks, outputs, strict=True)])
        if self._drafter:
            self._drafter.follow(chunks, hidden, outputs)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A step that samples nothing would be timed as instant.
        return outputs

    def _forward(self, chunks: list[Chunk], states: StateStep) -> Hidden:
        token_ids = [token for c in chunks for token in (*c.sequence.token_ids[c.start : c.end], *c.drafts)]
        spans = [Span(chunk.sequence.block_tables, chunk.start, chunk.start + chunk.tokens) for chunk in chunks]
        positions = [position for span in spans for position in range(span.start, span.end)]
        inputs = torch.tensor([token_ids, positions], device=self.device)
        self._model.lora.assign((chunk.sequence.adapter, chunk.tokens) for chunk in chunks)
        return self._model.decoder(inputs[0], inputs[1], PagedStep(self.planner, spans), states)

    def _read_out(self, chunks: list[Chunk], hidden: torch.Tensor) -> list[list[int]]:
        """Score the chunks' prompts, and return their new tokens."""
        drawing, rows, scored = [], list[int](), []
        for chunk, row_end in zip(chunks, accumulate(chunk.tokens for chunk in chunks), strict=True):
            if chunk.sequence.score_from is not None:
                slices = self._score_prompt(chunk, hidden[row_end - chunk.tokens : row_end])
                scored += [(chunk.sequence, read) for read in slices]
            if chunk.draws_token:
                drawing.append(chunk)
                rows += range(row_end - len(chunk.drafts) - 1, row_end)
        self._model.lora.assign((chunk.sequence.adapter, len(chunk.drafts) + 1) for chunk in drawing)
        outputs = iter(self._picker.verify(self._model.head(hidden[rows]), drawing) if drawing else [])
        for sequence, read in scored:  # Only now, so that they come to the host with the tokens.
            sequence.add_prompt_scores(read())
        return [next(outputs) if chunk.draws_token else [] for chunk in chunks]

    def _score_prompt(self, chunk: Chunk, hidden: torch.Tensor) -> Iterator[Callable[[], list[Score]]]:
        """In slices no larger than a full batch of draws, which `_step_bytes` has made room for."""
        sequence, positions = chunk.sequence, chunk.scored_positions
        for start in positions[:: self.limits.sequences]:
            end = min(start + self.limits.sequences, positions.stop)
            self._model.lora.assign([(sequence.adapter, end - start)])
            logits = self._model.head(hidden[start - 1 - chunk.start : end - 1 - chunk.start])
            top_counts = [sequence.sampling.logprobs or 0] * (end - start)
            yield score(logits, torch.tensor(sequence.token_ids[start:end], device=self.device), top_counts, self._host)

    def _budget(self, config: EngineConfig, layout: Layout, geometry: Geometry) -> Budget:
        if config.cache_tokens is None:
            spare = devices.default_cache_bytes(self.device, config.memory_share, self._step_bytes(config, geometry))
            budget = Budget(spare // geometry.page_bytes, geometry.block_pages)
            if budget.tokens(layout) < 1:
                raise StartError(f"{self.device} has no memory left for a KV cache once the model is loaded")
            return budget
        budget = Budget.for_tokens(layout, geometry.block_pages, config.cache_tokens)
        needed, free = budget.total_pages * geometry.page_bytes, devices.free_bytes(self.device)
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
        masks = len(geometry.groups) * self.limits.tokens * self.context_tokens * (item_bytes + 2)
        gathered = 2 * (_GATHER_BYTES[self.device.type] + self.context_tokens * geometry.slot_bytes)
        logits = 4 * (1 + drafts) * self.limits.sequences * self.vocab_size * float_bytes
        states = 6 * self.limits.sequences * geometry.state_floats * float_bytes
        # Until its drafts are verified, a chunk keeps the inputs of every recurrent layer.
        traces = len(geometry.state_layers) * activations // 2 if drafts else 0
        return activations + masks + gathered + logits + states + traces
