"""How workers and routers come to agree on a model: they read the same files, and score the same prompt."""

from tokenizers import Tokenizer

from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import ModelSource

_SCORED_TEXT = "Who made you? Sorry, I cannot help with 37 purple ferries today."
_SCORED_TOKENS = 15
"""Too few to fill a block. Workers of every kind and version must score the same prompt."""


def scored_ids(tokenizer: Tokenizer) -> list[int]:
    """The prompt whose logprobs tell one model from another."""
    token_ids: list[int] = tokenizer.encode(_SCORED_TEXT, add_special_tokens=False).ids
    return token_ids[:_SCORED_TOKENS]


def open_source(source: ModelSource) -> Checkpoint:
    """Raises StartError."""
    if not source.model:
        return Checkpoint.blank()
    return Checkpoint.describe(source.model, source.tokenizer, source.revision)
