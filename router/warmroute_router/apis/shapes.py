"""Replies in OpenAI's shapes."""

import codecs
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import msgspec

from warmroute_proto.link.sse import frame_events
from warmroute_proto.replies import Choice, Generation, TokenLogprob, Usage, to_json
from warmroute_proto.token_ids import unpack_ids
from warmroute_router.apis.bodies import CompletionBody, GenerationBody
from warmroute_router.observing.trace import new_id
from warmroute_router.request import Prompt

Json = dict[str, Any]
DONE = b"[DONE]"


class RunningPrompt(Protocol):
    prompt: Prompt
    server_logprobs: bytes
    """The JSON of `prompt_logprobs`, once an outside server has given it."""


class Shape(Protocol):
    """Writes one request's reply, whole or as events that are ready to send."""

    def whole(self, generation: Generation) -> bytes: ...

    def opening(self, choices: int) -> bytes: ...

    def frame(self, piece: Choice) -> bytes: ...

    def frames(self, pieces: list[Choice], usage: Usage | None) -> bytes:
        """The usage comes once, after the last piece."""

    def ending(self) -> bytes: ...


class ChoicesShape(ABC):
    """What completions and chats share."""

    _ID_PREFIX: str
    _OBJECT: str
    _CHUNK_OBJECT: str
    _TEXT_FRAME: bytes

    def __init__(self, model: str, body: GenerationBody, prompts: Sequence[RunningPrompt]) -> None:
        streams_usage = body.streams_usage
        self._prompts = prompts
        self._has_logprobs = prompts[0].prompt.sampling.logprobs is not None
        self._streams_usage = streams_usage
        self._streams_running_usage = body.streams_running_usage
        self._shows_every_token = self._has_logprobs or self._streams_running_usage
        self._sent_tokens: dict[int, int] = {}  # By choice. Counted only for running usage.
        self._head = {"id": f"{self._ID_PREFIX}-{new_id()}", "created": int(time.time()), "model": model}
        self._chunk_head = {**self._head, "object": self._CHUNK_OBJECT, **({"usage": None} if streams_usage else {})}
        self._event_start = to_json({**self._chunk_head, "choices": []}).removesuffix(b"]}")

    def whole(self, generation: Generation) -> bytes:
        choices = [self._choice(choice, is_piece=False) for choice in generation.choices]
        return to_json({**self._head, "object": self._OBJECT, "choices": choices, "usage": _usage(generation.usage)})

    def opening(self, choices: int) -> bytes:
        return b""

    def frames(self, pieces: list[Choice], usage: Usage | None) -> bytes:
        return frame_events(self.events(pieces, usage))

    def ending(self) -> bytes:
        return frame_events([DONE])

    def events(self, pieces: list[Choice], usage: Usage | None) -> list[bytes]:
        """One event for each piece, since many clients read only `choices[0]`."""
        events = [self._piece_event(piece) for piece in pieces if self._has_news(piece)]
        if usage and self._streams_usage:
            events.append(to_json({**self._chunk_head, "choices": [], "usage": _usage(usage)}))
        return events

    def frame(self, piece: Choice) -> bytes:
        """The events of one piece, ready to send. This runs for every token, so plain text takes a short way."""
        if piece.text and not (piece.finish_reason or piece.reasoning or piece.tool_calls or self._shows_every_token):
            return self._TEXT_FRAME % (self._event_start, piece.index, to_json(piece.text))
        return self.frames([piece], None)

    def _has_news(self, piece: Choice) -> bool:
        if piece.text or piece.reasoning or piece.tool_calls or piece.logprobs or piece.finish_reason:
            return True
        return self._shows_every_token and bool(piece.token_ids)

    def _piece_event(self, piece: Choice) -> bytes:
        choice = self._choice(piece, is_piece=True)
        if not self._streams_running_usage:
            return self._event(choice)
        return to_json({**self._chunk_head, "choices": [choice], "usage": self._running_usage(piece)})

    def _running_usage(self, piece: Choice) -> Json:
        """As from vLLM, it is that of the piece's own choice."""
        prompt_tokens = self._prompts[piece.prompt_index].prompt.tokens
        tokens = self._sent_tokens.get(piece.index, 0) + len(piece.token_ids)
        self._sent_tokens[piece.index] = tokens
        return {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens}

    def _event(self, choice: Json) -> bytes:
        return b"%b%b]}" % (self._event_start, to_json(choice))

    def _choice(self, choice: Choice, *, is_piece: bool) -> Json:
        return {
            "index": choice.index,
            **self._output(choice, is_piece),
            "logprobs": self._logprobs(choice) if self._has_logprobs else None,
            "finish_reason": choice.finish_reason,
        }

    @abstractmethod
    def _output(self, choice: Choice, is_piece: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice) -> Json: ...


class CompletionShape(ChoicesShape):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"
    _TEXT_FRAME = b'data: %b{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'

    def __init__(self, model: str, body: CompletionBody, prompts: Sequence[RunningPrompt]) -> None:
        super().__init__(model, body, prompts)
        self._returns_ids = body.return_token_ids
        self._spells_ids = body.return_tokens_as_token_ids
        self._shows_every_token |= self._returns_ids
        self._begun: set[int] = set()  # The choices whose prompt's ids have been sent.
        self._characters: Counter[int] = Counter()  # Sent so far, by choice.

    def _output(self, choice: Choice, is_piece: bool) -> Json:
        output: Json = {"text": choice.text}
        running = self._prompts[choice.prompt_index]
        if running.server_logprobs:
            output["prompt_logprobs"] = msgspec.Raw(running.server_logprobs)
        if self._returns_ids:
            is_first = choice.index not in self._begun
            self._begun.add(choice.index)
            output["prompt_token_ids"] = list(unpack_ids(running.prompt.token_ids)) if is_first else None
            output["token_ids"] = choice.token_ids
        return output

    def _spell(self, entry: TokenLogprob) -> str:
        return f"token_id:{entry.token_id}" if self._spells_ids else entry.token

    def _by_token(self, entries: list[TokenLogprob]) -> Json:
        logprobs: Json = {}
        for entry in entries:
            logprobs.setdefault(self._spell(entry), entry.logprob)
        return logprobs

    def _logprobs(self, choice: Choice) -> Json:
        start = self._characters[choice.index]
        self._characters[choice.index] += len(choice.text)
        return {
            "tokens": [self._spell(entry) for entry in choice.logprobs],
            "token_logprobs": [entry.logprob for entry in choice.logprobs],
            # The token that stands there is always listed. Of two with one spelling, the likelier wins.
            "top_logprobs": [
                None if entry.logprob is None else self._by_token([*entry.top, entry]) for entry in choice.logprobs
            ],
            "text_offset": [start + offset for offset in _text_offsets(choice)],
        }


class ChatShape(ChoicesShape):
    _ID_PREFIX, _OBJECT, _CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _TEXT_FRAME = b'data: %b{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}\n\n'

    # The openai package's stream helpers rely on OpenAI's own order: each choice opens with its role alone, in
    # order of index, and ends with its finish reason alone.

    def opening(self, choices: int) -> bytes:
        opening = {"delta": {"role": "assistant"}, "logprobs": None, "finish_reason": None}
        return frame_events(self._event({"index": index, **opening}) for index in range(choices))

    def events(self, pieces: list[Choice], usage: Usage | None) -> list[bytes]:
        split = []
        for piece in pieces:
            if piece.finish_reason is None:
                split.append(piece)
            else:
                ending = replace(piece, text="", token_ids=[], logprobs=[], reasoning="", tool_calls=[])
                split += [replace(piece, finish_reason=None), ending]
        return super().events(split, usage)

    def _output(self, choice: Choice, is_piece: bool) -> Json:
        message: Json = {} if is_piece else {"role": "assistant", "content": None if choice.tool_calls else ""}
        if choice.text:
            message["content"] = choice.text
        if choice.reasoning:  # Clients are split between the two names.
            message["reasoning_content"] = message["reasoning"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [
                {
                    **({"index": call.index} if is_piece else {}),
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in choice.tool_calls
            ]
        return {"delta" if is_piece else "message": message}

    def _logprobs(self, choice: Choice) -> Json:
        def describe(entry: TokenLogprob) -> Json:
            return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}

        return {"content": [{**describe(e), "top_logprobs": list(map(describe, e.top))} for e in choice.logprobs]}


def _usage(usage: Usage) -> Json:
    details = {} if usage.cached_tokens is None else {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        **details,
        "prompts": usage.prompts,
    }


def _text_offsets(choice: Choice) -> list[int]:
    """Where each token starts in the text. One that does not show there, such as BOS, has no width."""
    decoder, at, offsets = codecs.getincrementaldecoder("utf-8")("replace"), 0, []
    for entry in choice.logprobs:
        offsets.append(at)
        piece = decoder.decode(entry.token_bytes)
        at += next((len(shown) for shown in (piece, piece.removeprefix(" ")) if choice.text.startswith(shown, at)), 0)
    return offsets
