"""Builds an engine from its settings."""

import logging
from dataclasses import dataclass

from warmroute_host.checkpoint import Checkpoint, tokenizer_digest
from warmroute_host.model_sources import scored_ids
from warmroute_host.text_stream import Detokenizer
from warmroute_index.layout import GroupKind, Layout
from warmroute_index.members import Adapter
from warmroute_proto.errors import StartError, one_line
from warmroute_workers.cache.budget import Budget
from warmroute_workers.cache.loader import Loader
from warmroute_workers.cache.manager import CacheManager
from warmroute_workers.cache.scheduler import Scheduler
from warmroute_workers.cache.tiers import KvMemory
from warmroute_workers.config import NGRAM, EngineConfig
from warmroute_workers.core.engine_core import EngineCore, Runner
from warmroute_workers.core.ngram import NgramDrafter
from warmroute_workers.core.scoring import score_prompt
from warmroute_workers.core.simulated import (
    SIMULATED_CACHE_TOKENS,
    SIMULATED_LIMITS,
    SIMULATED_TOKEN_BYTES,
    SimulatedMemory,
    SimulatedRunner,
)
from warmroute_workers.disk.folder import make_root
from warmroute_workers.model_files.adapters import open_adapters
from warmroute_workers.model_files.downloads import plan_model
from warmroute_workers.text.grammar import GrammarCompiler
from warmroute_workers.tiering import digest_kv, open_tiers

logger = logging.getLogger(__name__)

_SIMULATED_STATE_TOKENS = 512
"""A simulated recurrent state takes the memory of this many tokens of attention."""

_LANDING_STEPS = 4
"""Loads may copy this many full steps' worth of KV between two steps, which takes less time than one of them."""


@dataclass(frozen=True)
class LoadedEngine:
    core: EngineCore
    kind: str
    device: str
    model_digest: str
    tokenizer_digest: str
    kv_digest: str
    logprobs: tuple[float, ...] = ()
    """Of the prompt by which models are told apart."""
    config_digest: str = ""


def load_engine(config: EngineConfig) -> LoadedEngine:
    """Raises StartError."""
    cache_tokens = config.cache_tokens or (SIMULATED_CACHE_TOKENS if config.simulated else None)
    if cache_tokens is not None and cache_tokens < config.block_tokens:
        raise StartError(f"--kv-cache-tokens {cache_tokens} is less than one block of {config.block_tokens}")
    if config.disk_cache:
        make_root(config.disk_cache)
    plan = plan_model(config)
    if config.hash_unit_tokens not in (None, plan.layout.hash_unit_tokens):
        logger.warning(
            "--hash-unit %d is not used: hits end inside a block only on models with recurrent layers and no "
            "sliding window. For finer hits, lower --block-size",
            config.hash_unit_tokens,
        )
    adapter_files = open_adapters(config.adapters)
    checkpoint = Checkpoint.open(config.model, weights=not config.simulated)
    tokenizer = checkpoint.load_tokenizer()
    runner: Runner
    memory: KvMemory
    if config.simulated:
        runner = SimulatedRunner(checkpoint.vocab_size, checkpoint.context_tokens, config.speeds)
        budget = _simulated_budget(plan.layout, config.cache_tokens or SIMULATED_CACHE_TOKENS)
        memory = _simulated_memory(plan.layout)
        # The digest keeps made-up tokens out of a cluster of real workers.
        digest = f"simulated-{checkpoint.config_digest()}"
        limits, kind, device = SIMULATED_LIMITS, "simulated", "none"
    else:
        from warmroute_workers.engine.runner import TorchRunner  # Only this kind of worker pays for torch.

        runner = TorchRunner(checkpoint, config, plan, adapter_files)
        budget = runner.budget
        memory = runner.memory
        limits, kind, device, digest = runner.limits, "torch", str(runner.device), checkpoint.weights_digest()

    cache = CacheManager(plan.layout, budget, prefix_caching=config.prefix_caching)
    grammars = GrammarCompiler(tokenizer, checkpoint.vocab_size, checkpoint.eos_token_ids)
    adapters = tuple(Adapter(files.name, files.digest) for files in adapter_files)
    kv_digest = ""
    if config.prefix_caching:
        kv_digest = digest_kv(digest if config.simulated else checkpoint.exact_digest(), plan.layout, memory)
    tiers = open_tiers(config, cache, memory, kv_digest)
    loader = Loader(cache, tiers, _LANDING_STEPS * limits.tokens) if config.prefix_caching else None
    scheduler = Scheduler(cache, limits, config.draft_tokens if config.draft else 0, loader)
    ngrams = NgramDrafter(config.draft_tokens) if config.draft == NGRAM else None
    core = EngineCore(scheduler, runner, Detokenizer(tokenizer), grammars, adapters, ngrams=ngrams)
    try:
        core.warm_up()
        logprobs = () if config.simulated else score_prompt(core, scored_ids(tokenizer))
    except Exception as error:
        raise StartError(f"model {config.model!r} does not run on {device}: {one_line(error)}") from error
    config_digest = "" if config.simulated else checkpoint.config_digest()
    return LoadedEngine(core, kind, device, digest, tokenizer_digest(tokenizer), kv_digest, logprobs, config_digest)


def _simulated_memory(layout: Layout) -> SimulatedMemory:
    attention_groups = sum(group.kind is not GroupKind.RECURRENT for group in layout.groups)
    return SimulatedMemory(layout.scheduler_block_tokens * SIMULATED_TOKEN_BYTES // attention_groups)


def _simulated_budget(layout: Layout, tokens: int) -> Budget:
    block_pages = tuple(
        -(-_SIMULATED_STATE_TOKENS // group.block_tokens) if group.kind is GroupKind.RECURRENT else 1
        for group in layout.groups
    )
    return Budget.for_tokens(layout, block_pages, tokens)
