"""Checks and encodes the fields of a completion that go to an outside server unread."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from warmroute_index.members import Capability, Member
from warmroute_proto.errors import InvalidRequestError
from warmroute_router.chat.schemas import safe_schema
from warmroute_router.intake.refusals import refuse_unsafe_fields

MAX_BYTES = 2**24
"""For all prompts of a request together, since the call for each one carries them."""


def take_server_fields(members: Sequence[Member]) -> bool:
    return bool(members) and all(Capability.SERVER_FIELDS in member.capabilities for member in members)


def encode_server_fields(
    fields: Mapping[str, Any], schema: Mapping[str, Any] | None, prompts: int
) -> tuple[tuple[str, bytes], ...]:
    """Raises InvalidRequestError.

    The schema goes as it is, and not as our grammar, since vLLM may have only one engine for all enforced output.
    """
    refuse_unsafe_fields(fields)
    if schema is not None:
        settings = {**fields.get("structured_outputs", {}), "json": safe_schema(schema, "sampling.json_schema")}
        fields = {**fields, "structured_outputs": settings}
    encoded = tuple((name, msgspec.json.encode(value)) for name, value in fields.items())
    sizes = {name: len(name) + len(value) for name, value in encoded}
    if sum(sizes.values()) * prompts > MAX_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InvalidRequestError(f"sent with each prompt, it would exceed {MAX_BYTES} bytes", field=largest[:100])
    return encoded
