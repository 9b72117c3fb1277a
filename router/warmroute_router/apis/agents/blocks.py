"""What the two APIs' replies share: a row of blocks, each a thought, a text or a call, told in named events."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from warmroute_proto.replies import Choice, Generation, ToolCall, Usage, to_json

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]


class Kind(Enum):
    THOUGHT = auto()
    TEXT = auto()


class BlockShape(ABC):
    """A whole reply is the one that its events would have built, so the two cannot differ."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self.blocks: list[Json] = []
        """Those that are complete. The open one's index is thus their number."""
        self._open_kind: Kind | None = None
        self._open_texts: list[str] = []
        self._finish_reason: str | None = None
        self._events: list[bytes] = []
        self._token_bytes = token_bytes
        self._token_ids: list[int] = []

    def whole(self, generation: Generation) -> bytes:
        self.frames(generation.choices, None)
        return to_json(self._reply(generation.usage))

    def opening(self, choices: int) -> bytes:
        self._begin()
        return self._take_events()

    def frame(self, piece: Choice) -> bytes:
        self._token_ids += piece.token_ids
        self._write(Kind.THOUGHT, piece.reasoning)
        self._write(Kind.TEXT, piece.text)
        if piece.tool_calls or piece.finish_reason:
            self._close_open_block()
        for call in piece.tool_calls:
            self.blocks.append(self._call(call))
        self._finish_reason = piece.finish_reason
        return self._take_events()

    def frames(self, pieces: list[Choice], usage: Usage | None) -> bytes:
        events = b"".join(map(self.frame, pieces))
        if usage:
            self._end(self._reply(usage))
        return events + self._take_events()

    def ending(self) -> bytes:
        return b""

    def _spell_tokens(self) -> list[bytes]:
        """The raw output, with its markers and any stop string."""
        return list(map(self._token_bytes, self._token_ids))

    def _emit(self, name: str, /, **fields: Any) -> None:
        self._events.append(b"event: %b\ndata: %b\n\n" % (name.encode(), to_json({"type": name, **fields})))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind is not self._open_kind:
            self._close_open_block()
            self._open_kind = kind
            self._open(kind)
        self._open_texts.append(text)
        self._add(kind, text)

    def _close_open_block(self) -> None:
        if self._open_kind:
            self.blocks.append(self._close(self._open_kind, "".join(self._open_texts)))
            self._open_kind = None
            self._open_texts = []

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _open(self, kind: Kind) -> None: ...

    @abstractmethod
    def _add(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _close(self, kind: Kind, text: str) -> Json:
        """Returns the whole block."""

    @abstractmethod
    def _call(self, call: ToolCall) -> Json:
        """Tell a call from its start to its end, and return its block."""

    @abstractmethod
    def _reply(self, usage: Usage | None) -> Json:
        """As it stands before any output if there is no usage, and otherwise at the end."""

    @abstractmethod
    def _end(self, reply: Json) -> None: ...
