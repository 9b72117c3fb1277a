"""Writes packed token ids as a JSON list, and skips the stretches of ids that it has written before."""

import msgspec

from warmroute_index.memo import Memo
from warmroute_proto.token_ids import ID_BYTES, unpack_ids

_STRETCH_BYTES = 1024 * ID_BYTES
_MAX_BYTES = 2**22
"""About 400,000 tokens."""


class IdLists:
    def __init__(self) -> None:
        self._texts: Memo[tuple[str, bytes], bytes] = Memo(_MAX_BYTES, lambda key, text: len(key[1]) + len(text))

    def write(self, token_ids: bytes, cache_key: str) -> msgspec.Raw:
        """Nothing is shared between cache keys, since the time taken would tell of another tenant's prompts."""
        texts = []
        for start in range(0, len(token_ids), _STRETCH_BYTES):
            stretch = token_ids[start : start + _STRETCH_BYTES]
            text = self._texts.get((cache_key, stretch))
            if text is None:
                text = msgspec.json.encode(unpack_ids(stretch))[1:-1]
                if len(stretch) == _STRETCH_BYTES:
                    self._texts.keep({(cache_key, stretch): text})
            texts.append(text)
        return msgspec.Raw(b"[%b]" % b",".join(texts))
