"""Decides where a request is prepared: on the event loop if it is small, and else on a thread.

Long work on the loop would stall every stream, while short work costs less than the hop to a thread. A small request
takes the loop about 2.5 ms at most, even if none of it has been seen before.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from warmroute_proto.token_ids import count_ids
from warmroute_router.request import Chat, Content, PackedIds, Request

SMALL_CHARACTERS = 4096

_IDS_PER_CHARACTER = 8
"""So many ids are checked and hashed in the time that one character is tokenized."""

_ITEM_CHARACTERS = 64
"""What a prompt or a message costs beside its text."""

_Result = TypeVar("_Result")


def is_small(request: Request) -> bool:
    """Schemas, tools and a template's settings may take any time, so a request with one of them is never small."""
    options = request.sampling
    if options.json_schema is not None or options.echo:
        return False
    characters = 0.0
    for content in request.prompts:
        characters += _ITEM_CHARACTERS + _characters_of(content)
        if characters > SMALL_CHARACTERS:
            return False
    return True


async def spare_the_loop(compute: Callable[[], _Result], *, is_small: bool) -> _Result:
    return compute() if is_small else await asyncio.to_thread(compute)


def _characters_of(content: Content) -> float:
    if isinstance(content, str):
        return len(content)
    if isinstance(content, PackedIds):
        return count_ids(content.token_ids) / _IDS_PER_CHARACTER
    if not isinstance(content, Chat):
        return len(content or ()) / _IDS_PER_CHARACTER
    messages = content.messages[: SMALL_CHARACTERS // _ITEM_CHARACTERS]
    if content.tools or content.template_kwargs or any(message.tool_calls for message in messages):
        return SMALL_CHARACTERS
    return sum(_ITEM_CHARACTERS + len(message.content) + len(message.reasoning) for message in messages)
