"""Prints JSON for templates, and remembers the text of the objects that come in every turn."""

import json
import sys
from collections.abc import Hashable
from contextlib import suppress

import msgspec

from warmroute_index.memo import Memo
from warmroute_router.repeats import mark_of

MAX_BYTES = 2**24


class JsonPrinter:
    """Threads may share one."""

    def __init__(self) -> None:
        self.texts: Memo[Hashable, str] = Memo(MAX_BYTES, lambda _, text: sys.getsizeof(text))

    def to_json(
        self,
        x: object,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """With the parameters of transformers' `tojson` filter."""
        if type(x) is str and not ensure_ascii:  # Some templates quote every tool's result.
            with suppress(UnicodeEncodeError):
                return msgspec.json.encode(x).decode()
        mark = mark_of(x)
        key = mark and (mark, repr((ensure_ascii, indent, separators, sort_keys)))
        if key and (text := self.texts.get(key)):
            return text
        text = json.dumps(x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        if key:
            self.texts.keep({key: text})
        return text
