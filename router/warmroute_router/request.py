"""A request as a front end hands it over, and its prompts once they are ready to place."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from warmroute_proto.jobs import Sampling
from warmroute_proto.token_ids import count_ids


@dataclass(frozen=True)
class SamplingOptions:
    """Unchecked. None asks for the default."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    n: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False


@dataclass(frozen=True)
class Request:
    prompts: Sequence[str | Sequence[int] | None]
    """Text or token ids. None stands for a prompt that gave neither."""
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    model: str = ""
    cache_salt: str = ""


@dataclass(frozen=True)
class Prompt:
    token_ids: bytes
    """Packed. These very ids are hashed and run."""
    sampling: Sampling
    samples: int = 1
    cache_key: str = ""

    @property
    def tokens(self) -> int:
        return count_ids(self.token_ids)
