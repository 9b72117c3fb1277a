"""A server whose first stream breaks and cannot be carried on, and which answers the next request in full."""

import json

from aiohttp import web

ANSWER = "High tide is at noon."
FAILURE = {"error": {"message": "the engine failed", "type": "InternalServerError", "code": 500}}


class BreaksOnce:
    """For `ScriptedServer.on_request`. `last_event` follows the first words; without one the stream just ends."""

    def __init__(self, last_event=None):
        self.requests = 0
        self._last_events = [last_event] if last_event else []

    async def __call__(self, request, fields):
        if request.path not in _REPLIES or "kv_transfer_params" in fields:
            return web.json_response({"error": {"message": "not here"}}, status=400)
        self.requests += 1
        opening, closing, whole = _REPLIES[request.path]()
        if not fields.get("stream"):
            return web.json_response(whole)
        events = opening + (closing if self.requests > 1 else self._last_events)
        return web.Response(text="".join(map(_frame, events)), content_type="text/event-stream")


def _frame(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def _chat():
    choice = {"index": 0, "delta": {"role": "assistant", "content": ANSWER}, "token_ids": [7]}
    return [{"id": "c", "choices": [choice], "prompt_token_ids": [5, 6]}], [], {}


def _response():
    part = {"type": "output_text", "text": ANSWER, "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    usage = {"input_tokens": 9, "output_tokens": 6, "total_tokens": 15}
    whole = {"id": "resp_1", "object": "response", "status": "completed", "output": [item], "usage": usage}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    events = [
        {"type": "response.created", "response": {**whole, "status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        {"type": "response.content_part.added", **place, "part": {**part, "text": ""}},
        {"type": "response.output_text.delta", **place, "delta": ANSWER, "logprobs": []},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    numbered = [{**event, "sequence_number": number} for number, event in enumerate(events)]
    return numbered[:4], numbered[4:], whole


def _message():
    usage = {"input_tokens": 9, "output_tokens": 6}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    opening = [
        {"type": "message_start", "message": head},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": ANSWER}},
    ]
    closing = [
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return opening, closing, {**head, "content": [{"type": "text", "text": ANSWER}], "stop_reason": "end_turn"}


_REPLIES = {"/v1/chat/completions": _chat, "/v1/responses": _response, "/v1/messages": _message}
