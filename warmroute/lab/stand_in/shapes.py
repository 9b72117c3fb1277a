"""The replies of vLLM's four generating routes. A shape is fed a job's updates, and gives a stream or a whole."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from warmroute_proto.link.jobs import Delta, Score, Submit, Update
from warmroute_proto.token_ids import unpack_ids

Json = dict[str, Any]


class Shape:
    names_events = False
    """Whether each event of a stream has an `event:` line, and the stream no `[DONE]`."""
    default_max_tokens: int | None = None

    def __init__(self, fields: Json, submit: Submit, *, reports_cached_tokens: bool) -> None:
        self._fields = fields
        self._prompt = unpack_ids(submit.prompt)
        self._head = {"id": secrets.token_hex(8), "model": fields.get("model", "")}
        self._created = int(time.time())
        self._reports_cached_tokens = reports_cached_tokens
        self._cached_tokens = self._output_tokens = 0
        self._prompt_scores: list[Score] = []
        self._deltas: defaultdict[int, list[Delta]] = defaultdict(list)

    def add(self, update: Update) -> list[Json]:
        """Returns the events for a stream."""
        events = []
        self._prompt_scores += update.prompt_scores
        if update.count:
            self._cached_tokens = update.count.cached_tokens or 0
        for delta in update.deltas:
            self._output_tokens += len(delta.token_ids)
            events += self._events(delta, is_first=delta.sample not in self._deltas)
            self._deltas[delta.sample].append(delta)
        return events

    def closing_events(self) -> list[Json]:
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def _events(self, delta: Delta, *, is_first: bool) -> list[Json]:
        raise NotImplementedError

    def _joined(self) -> list[Delta]:
        return [
            Delta(
                sample,
                tuple(token for delta in deltas for token in delta.token_ids),
                "".join(delta.text for delta in deltas),
                deltas[-1].finish_reason,
                tuple(score for delta in deltas for score in delta.scores),
            )
            for sample, deltas in sorted(self._deltas.items())
        ]


class CompletionShape(Shape):
    default_max_tokens: int | None = 16
    _objects = ("text_completion", "text_completion")

    def closing_events(self) -> list[Json]:
        wants_usage = self._fields.get("stream_options", {}).get("include_usage")
        return [self._reply([], is_whole=False) | {"usage": self._usage()}] if wants_usage else []

    def whole(self) -> Json:
        choices = [self._choice(delta, is_first=True, is_whole=True) for delta in self._joined()]
        return self._reply(choices, is_whole=True) | {"usage": self._usage()}

    def _events(self, delta: Delta, *, is_first: bool) -> list[Json]:
        return [self._reply([self._choice(delta, is_first=is_first, is_whole=False)], is_whole=False)]

    def _reply(self, choices: list[Json], *, is_whole: bool) -> Json:
        return {**self._head, "object": self._objects[is_whole], "created": self._created, "choices": choices}

    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        choice: Json = {"index": delta.sample, "text": delta.text, "finish_reason": delta.finish_reason}
        if self._fields.get("return_token_ids"):
            choice |= {"token_ids": delta.token_ids, "prompt_token_ids": self._prompt if is_first else None}
        if delta.scores and is_first and self._fields.get("echo"):
            scores = [None, *self._prompt_scores, *delta.scores]
            choice["logprobs"] = _logprobs([*self._prompt, *delta.token_ids], scores)
        elif delta.scores:
            choice["logprobs"] = _logprobs(delta.token_ids, delta.scores)
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._output_tokens,
            "total_tokens": len(self._prompt) + self._output_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens} if self._reports_cached_tokens else None,
        }


class ChatShape(CompletionShape):
    default_max_tokens = None
    _objects = ("chat.completion.chunk", "chat.completion")

    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        message = {"content": delta.text} | ({"role": "assistant"} if is_first else {})
        kind = "message" if is_whole else "delta"
        return {"index": delta.sample, kind: message, "finish_reason": delta.finish_reason}


class ResponseShape(Shape):
    names_events = True

    def closing_events(self) -> list[Json]:
        return [{"type": "response.completed", "response": self.whole()}]

    def whole(self) -> Json:
        usage = {
            "input_tokens": len(self._prompt),
            "input_tokens_details": {"cached_tokens": self._cached_tokens},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": len(self._prompt) + self._output_tokens,
        }
        return self._response("completed", [self._item([_output_text(self._joined()[0].text)])], usage)

    def _events(self, delta: Delta, *, is_first: bool) -> list[Json]:
        place = {"item_id": self._head["id"], "output_index": 0, "content_index": 0}
        opening: list[Json] = [
            {"type": "response.created", "response": self._response("in_progress", [], None)},
            {"type": "response.output_item.added", "output_index": 0, "item": self._item([])},
            {"type": "response.content_part.added", **place, "part": _output_text("")},
        ]
        return [*opening * is_first, {"type": "response.output_text.delta", **place, "delta": delta.text}]

    def _item(self, content: list[Json]) -> Json:
        status = "completed" if content else "in_progress"
        return {"type": "message", "id": self._head["id"], "role": "assistant", "status": status, "content": content}

    def _response(self, status: str, output: list[Json], usage: Json | None) -> Json:
        state = {"status": status, "output": output, "usage": usage}
        return {**self._head, "object": "response", "created_at": self._created, **state}


class MessageShape(Shape):
    names_events = True

    def closing_events(self) -> list[Json]:
        whole = self.whole()
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": whole["usage"]},
            {"type": "message_stop"},
        ]

    def whole(self) -> Json:
        delta = self._joined()[0]
        usage = {"input_tokens": len(self._prompt), "output_tokens": self._output_tokens}
        if self._reports_cached_tokens:
            usage["input_tokens"] -= self._cached_tokens
            usage["cache_read_input_tokens"] = self._cached_tokens
        reason = "max_tokens" if delta.finish_reason == "length" else "end_turn"
        return self._message([{"type": "text", "text": delta.text}], usage) | {"stop_reason": reason}

    def _events(self, delta: Delta, *, is_first: bool) -> list[Json]:
        usage = {"input_tokens": len(self._prompt), "output_tokens": 0}
        opening: list[Json] = [
            {"type": "message_start", "message": self._message([], usage)},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ]
        text = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": delta.text}}
        return [*opening * is_first, text]

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {**self._head, "type": "message", "role": "assistant", "content": content, "usage": usage}


def _output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _logprobs(token_ids: Sequence[int], scores: Sequence[Score | None]) -> Json:
    """Tokens are spelt as under vLLM's `return_tokens_as_token_ids`."""
    return {
        "tokens": [f"token_id:{token}" for token in token_ids],
        "token_logprobs": [score and score.logprob for score in scores],
        "top_logprobs": [
            score and {f"token_id:{token}": value for token, value in ((drawn, score.logprob), *score.top)}
            for drawn, score in zip(token_ids, scores, strict=True)
        ],
    }
