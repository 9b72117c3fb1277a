"""Drafts without a model: guesses that a sequence goes on as it did when it last had the same ending."""

from weakref import WeakKeyDictionary

from warmroute_proto.token_ids import pack_ids
from warmroute_workers.cache.sequence import Sequence

_ENDING_TOKENS = (2, 3, 4, 6)
"""One token recurs by chance too often. A longer ending picks the right one of several places."""

_ID_BYTES = len(pack_ids([0]))


class NgramDrafter:
    def __init__(self, draft_tokens: int) -> None:
        self._draft_tokens = draft_tokens
        # Packed ids, which are searched in C and need no index.
        self._texts: WeakKeyDictionary[Sequence, bytearray] = WeakKeyDictionary()

    def propose(self, sequence: Sequence) -> tuple[int, ...]:
        token_ids = sequence.token_ids
        text = self._texts.setdefault(sequence, bytearray())
        text += pack_ids(token_ids[len(text) // _ID_BYTES :])
        start = None
        for tokens in _ENDING_TOKENS:
            # A longer ending contains the shorter one, so it cannot lie after it.
            found = _find_ending(text, tokens, start or len(token_ids) - 1)
            if found is None:
                break
            start = found
        if start is None:
            return ()
        period = len(token_ids) - start  # If the guess runs into the present, the sequence is in a loop.
        return tuple(token_ids[start + ahead % period] for ahead in range(self._draft_tokens))


def _find_ending(text: bytearray, tokens: int, limit: int) -> int | None:
    """The position after the last place, up to `limit`, that has the text's last `tokens`."""
    ending, stop = text[-tokens * _ID_BYTES :], limit * _ID_BYTES
    while (at := text.rfind(ending, 0, stop)) >= 0:
        if at % _ID_BYTES == 0:
            return at // _ID_BYTES + tokens
        stop = at + len(ending) - 1
    return None
