"""The prompts that the bridge has passed on lately. They tell where a store belongs when its parent is unknown."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from warmroute_index.hashing import Encoding, packed_encoding
from warmroute_index.known_chains import KnownChains
from warmroute_index.layout import Layout
from warmroute_proto.token_ids import ID_BYTES, count_ids
from warmroute_workers.bridge.mirror.digests import Digests

_FINISHED_PROMPTS = 32
"""Events can come after the reply, as when they have to be replayed."""
_ENDING_BYTES = 16 * ID_BYTES


@dataclass(eq=False)
class SentPrompt:
    token_ids: bytes
    adapter: str = ""
    cache_key: str = ""
    is_announced: bool = False
    """Whether the server's events have shown its blocks."""
    _chains: dict[tuple[int, int], Digests] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return count_ids(self.token_ids)

    @property
    def encoding(self) -> Encoding:
        return packed_encoding(adapter=self.adapter, cache_key=self.cache_key)

    def goes_on_from(self, other: "SentPrompt") -> bool:
        """Prompts often start alike, so the other's end is compared first."""
        ending = other.token_ids[-_ENDING_BYTES:]
        return (
            self.token_ids.startswith(ending, len(other.token_ids) - len(ending))
            and (self.adapter, self.cache_key) == (other.adapter, other.cache_key)
            and self.token_ids.startswith(other.token_ids)
        )

    def digests(self, layout: Layout, known: KnownChains | None = None) -> Digests:
        """`known` spares the work on the start that it shares with an earlier prompt."""
        cut = layout.hash_unit_tokens, layout.lookahead_tokens
        if cut not in self._chains:
            hashes = (known or KnownChains(0)).hashes(self.token_ids, layout, self.adapter, self.cache_key)
            self._chains[cut] = Digests(hashes)
        return self._chains[cut]


class RecentPrompts:
    def __init__(self) -> None:
        self._running: set[SentPrompt] = set()
        self._finished: deque[SentPrompt] = deque(maxlen=_FINISHED_PROMPTS)

    @contextmanager
    def running(self, prompt: SentPrompt) -> Iterator[None]:
        self._running.add(prompt)
        try:
            yield
        finally:
            self._running.remove(prompt)
            self._keep(prompt)

    def _keep(self, prompt: SentPrompt) -> None:
        """A turn takes the place of the one before, so that a conversation does not crowd out all others.

        One whose events are still to come stays, since its end tells where a partial entry belongs.
        """
        for earlier in reversed(self._finished):
            if earlier.is_announced and prompt.goes_on_from(earlier):
                self._finished.remove(earlier)
                break
        self._finished.append(prompt)

    def is_running(self, prompt: SentPrompt) -> bool:
        return prompt in self._running

    def encodings_of(self, start: bytes) -> list[Encoding]:
        """One for each adapter and salt under which a prompt began with these packed ids."""
        prompts = (prompt for prompt in (*self._running, *self._finished) if prompt.token_ids.startswith(start))
        return [prompt.encoding for prompt in {(each.adapter, each.cache_key): each for each in prompts}.values()]

    def find(self, token_ids: bytes, adapter: str, step_tokens: int) -> Iterator[tuple[SentPrompt, int]]:
        """Each prompt that has these packed ids at a positive multiple of `step_tokens`, with that position."""
        step = step_tokens * ID_BYTES
        for prompt in (*self._running, *self._finished):
            at = prompt.token_ids.find(token_ids, step) if prompt.adapter == adapter else -1
            while at > 0:
                if not at % step:
                    yield prompt, at // ID_BYTES
                at = prompt.token_ids.find(token_ids, at - at % step + step)
