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
    _id_prefix = "chatcmpl-"

    def __init__(self, fields: Json, submit: Submit, *, reports_cached_tokens: bool) -> None:
        self._fields = fields
        self._prompt = unpack_ids(submit.prompt)
        self.reply_id = self._id_prefix + secrets.token_hex(8)
        self._head = {"id": self.reply_id, "model": fields.get("model", "")}
        self._returns_ids = bool(fields.get("return_token_ids"))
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
    _id_prefix = "cmpl-"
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
        choice: Json = {
            "index": delta.sample,
            "text": delta.text,
            "logprobs": None,
            "finish_reason": delta.finish_reason,
            "stop_reason": None,
            "prompt_token_ids": self._prompt if self._returns_ids and is_first else None,
            "token_ids": delta.token_ids if self._returns_ids else None,
        }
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
    _id_prefix = "chatcmpl-"
    _objects = ("chat.completion.chunk", "chat.completion")

    def whole(self) -> Json:
        return super().whole() | {"prompt_token_ids": self._prompt if self._returns_ids else None}

    def _events(self, delta: Delta, *, is_first: bool) -> list[Json]:
        events = super()._events(delta, is_first=is_first)
        if not is_first:
            return events
        role = {"role": "assistant", "content": ""}
        choice = {"index": delta.sample, "delta": role, "logprobs": None, "finish_reason": None}
        opening = self._reply([choice], is_whole=False)
        opening["prompt_token_ids"] = self._prompt if self._returns_ids else None
        return [opening, *events]

    def _choice(self, delta: Delta, *, is_first: bool, is_whole: bool) -> Json:
        content = {"content": delta.text}
        said = {"message": {"role": "assistant", **content}} if is_whole else {"delta": content}
        token_ids = delta.token_ids if self._returns_ids else None
        details = {"logprobs": None, "finish_reason": delta.finish_reason, "token_ids": token_ids}
        return {"index": delta.sample, **said, **details}


class ResponseShape(Shape):
    names_events = True
    _id_prefix = "resp_"
    _sent_events = 0

    def closing_events(self) -> list[Json]:
        whole = self.whole()
        (item,) = whole["output"]
        (part,) = item["content"]
        return [
            self._event("output_text.done", **self._place, logprobs=[], text=part["text"]),
            self._event("content_part.done", **self._place, part=part),
            self._event("output_item.done", item=item, output_index=0),
            self._event("completed", response=whole),
        ]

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
        opening = self._opening_events() if is_first else []
        return [*opening, self._event("output_text.delta", **self._place, delta=delta.text, logprobs=[])]

    def _opening_events(self) -> list[Json]:
        response = self._response("in_progress", [], None)
        return [
            self._event("created", response=response),
            self._event("in_progress", response=response),
            self._event("output_item.added", item=self._item([]), output_index=0),
            self._event("content_part.added", **self._place, part=_output_text("")),
        ]

    def _event(self, kind: str, **fields: object) -> Json:
        """vLLM's events have their type last."""
        number = self._sent_events
        self._sent_events += 1
        return {**fields, "sequence_number": number, "type": f"response.{kind}"}

    @property
    def _item_id(self) -> str:
        return self.reply_id.replace(self._id_prefix, "msg_")

    @property
    def _place(self) -> Json:
        return {"content_index": 0, "item_id": self._item_id, "output_index": 0}

    def _item(self, content: list[Json]) -> Json:
        status = "completed" if content else "in_progress"
        return {"type": "message", "id": self._item_id, "role": "assistant", "status": status, "content": content}

    def _response(self, status: str, output: list[Json], usage: Json | None) -> Json:
        """It repeats the request's tools, which makes an agent's first and last events large."""
        echoed = {"instructions": self._fields.get("instructions"), "tools": self._fields.get("tools", [])}
        state = {"status": status, "output": output, "usage": usage}
        return {**self._head, "object": "response", "created_at": self._created, **echoed, **state}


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
        text = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": delta.text}, "index": 0}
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
