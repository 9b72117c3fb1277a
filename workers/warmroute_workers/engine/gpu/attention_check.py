"""Compares the attention kernel with the portable path, on this device and at one layer's own shapes and dtype."""

import logging

import torch

from warmroute_index.hashing import packed_encoding
from warmroute_index.layout import Layout
from warmroute_proto.errors import one_line
from warmroute_proto.link.jobs import Sampling
from warmroute_workers.cache.pool import Block
from warmroute_workers.cache.sequence import Sequence
from warmroute_workers.engine.gpu.attention_plan import KernelPlan
from warmroute_workers.engine.gpu.batch import Batch, Padding
from warmroute_workers.engine.gpu.tables import BlockTables
from warmroute_workers.engine.pages import Geometry, LayerSizes, Pages
from warmroute_workers.engine.portable_attention import PortablePlan
from warmroute_workers.engine.spans import Span, View
from warmroute_workers.engine.upload import Upload
from warmroute_workers.model_files.cache_layout import CachePlan

logger = logging.getLogger(__name__)

_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 6e-2}
"""For outputs of up to about 4. A wrong slot or mask is off by about 1."""

_LONGEST_WINDOW_TOKENS = 8192
"""The check's contexts outgrow a window up to this one."""

_CUT_TOKENS = 170
"""A context this long is cut into parts."""

_GATHER_BYTES = 2**20


def kernel_passes(view: View, geometry: Geometry, device: torch.device) -> bool:
    """Warns if not."""
    try:
        difference = _largest_difference(view._replace(group=0), geometry, device)
    except Exception as error:  # Such as a tile that is too large for this GPU.
        problem = f"failed ({one_line(error)})"
    else:
        if difference <= _TOLERANCES[geometry.dtype]:
            return True
        problem = f"differs from the portable path by {difference:.2g}"
    layers = f"layers with a window of {view.window}" if view.window else "full-attention layers"
    logger.warning("the Triton attention kernel %s, so %s take the slower portable path", problem, layers)
    return False


def plan_alone(pages: Pages, spans: list[Span], view: View, padding: Padding | None = None) -> KernelPlan:
    """With block tables of its own."""
    sequences = [Sequence([], 0, packed_encoding(), Sampling(0), block_tables=span.block_tables) for span in spans]
    longest_tokens = max(len(span.block_tables[0]) for span in spans) * pages.geometry.block_tokens
    tables = BlockTables(pages, Upload(pages.device), len(spans), longest_tokens)
    tables.assign_rows(sequences)
    tables.plan_update(sequences)()
    return KernelPlan(Batch(tables, spans, padding), view)


def _largest_difference(view: View, model: Geometry, device: torch.device) -> float:
    """Over a decode step and a mixed one, in a scratch cache of one layer whose blocks are in random order."""
    far = min(view.window or 0, _LONGEST_WINDOW_TOKENS) + _CUT_TOKENS
    steps = [[(0, 1), (4, 5), (far, far + 1)], [(0, 37), (9, 13), (far, far + 1), (far - 30, far + 10)]]
    span_blocks = (far + 10 + view.shift) // model.block_tokens + 1
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, model.dtype)

    plan = CachePlan(Layout.full_attention(model.block_tokens), layer_groups=(0,))
    geometry = Geometry(plan, LayerSizes(view.kv_shape, state_floats=0, draft_shapes=()), model.dtype)
    order = torch.randperm(len(steps[-1]) * span_blocks, generator=generator)
    pages, place = Pages(geometry, len(order), device, _GATHER_BYTES), geometry.places[0]
    pages.memory.copy_(noise(*pages.memory.shape))
    tables: list[list[Block]] = [[(page,) for page in own.tolist()] for own in order.split(span_blocks)]

    _, kv_heads, dimensions = view.kv_shape
    heads, differences = kv_heads * view.heads_per_kv_head, []
    for step in steps:
        spans = [Span([table], start, end) for table, (start, end) in zip(tables, step, strict=False)]
        tokens = sum(end - start for start, end in step)
        # Scores this large single out a few keys. An average of many would hide a wrong one.
        query, scale = noise(tokens, heads, dimensions), 3 * dimensions**-0.5
        key_value, sinks = noise(tokens, *view.kv_shape), noise(heads) if view.has_sinks else None
        outputs = []
        for path in (plan_alone(pages, spans, view), PortablePlan(pages, spans, view)):
            path.write(place, key_value)
            outputs.append(path.attend(place, query, scale, sinks).float())
        differences.append((outputs[0] - outputs[1]).abs().max())
    return torch.stack(differences).max().item()
