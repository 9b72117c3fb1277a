"""Packs the token ids of a large body while it is decoded. As Python's integers they would take ten times the room.

In the lists of one field, each *run* of ids gives way to one `PackedIds`.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from warmroute_proto.token_ids import unpack_ids
from warmroute_router import json_slices
from warmroute_router.request import PackedIds


class RunPacker:
    """For a field that holds a list of ids, or a list of such lists."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._whole_lists = 0

    def __call__(self, fields: dict[str, Any]) -> None:
        items = fields.get(self._field)
        if not isinstance(items, list) or not items:
            return
        if isinstance(items[0], list):
            for inner in items[self._whole_lists :]:
                if isinstance(inner, list):
                    pack_end(inner)
            self._whole_lists = len(items) - 1
        else:
            pack_end(items)


def joined(items: Any) -> Any:
    """One `PackedIds` for a list of nothing but runs. Anything else comes back as it was given in the body."""
    if not isinstance(items, list) or not items or not isinstance(items[0], PackedIds):
        return items
    count = _count_runs(items)
    token_ids = b"".join([run.token_ids for run in items[:count]])
    if count < len(items):
        return [*unpack_ids(token_ids), *items[count:]]
    return PackedIds(token_ids, max(run.largest for run in items))


def _count_runs(items: list[Any]) -> int:
    return next((at for at, item in enumerate(items) if not isinstance(item, PackedIds)), len(items))


def pack_end(items: list[Any]) -> None:
    """Once something else stands among the ids, the list is left to grow, and its reader names the fault."""
    count = _count_runs(items)
    if len(items) - count <= json_slices.SLICE_BYTES and set(map(type, end := items[count:])) == {int}:
        with suppress(OverflowError):
            if run := PackedIds.narrow(np.array(end, np.uint64)):
                items[count:] = [run]
