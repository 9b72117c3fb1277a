"""The difference between the items that the index should have and those that were sent, in the order it arose."""

from collections.abc import Sequence
from itertools import repeat


class Backlog:
    """A queue that items can also leave out of turn.

    A dict is slow to give up its first item, and an OrderedDict is slow in all else. So items come into one dict, and
    a long backlog is turned round into a second, to leave from its end.
    """

    def __init__(self) -> None:
        self._newer: dict[bytes, bool] = {}
        self._older: dict[bytes, bool] = {}  # The oldest is last.

    def __bool__(self) -> bool:
        return bool(self._newer or self._older)

    def extend(self, items: Sequence[bytes]) -> None:
        self._newer.update(zip(items, repeat(True)))

    def put_in_front(self, items: Sequence[bytes]) -> None:
        self._older.update(dict.fromkeys(reversed(items), True))

    def take(self, max_items: int) -> tuple[bytes, ...]:
        if not self._older:
            newer, self._newer = self._newer, {}
            if len(newer) <= max_items:
                return tuple(newer)
            self._older = dict.fromkeys(reversed(newer), True)
        items = tuple([self._older.popitem()[0] for _ in range(min(max_items, len(self._older)))])
        if not self._older:
            self._older = {}  # An emptied dict keeps its memory.
        return items

    def cancel(self, items: Sequence[bytes]) -> Sequence[bytes]:
        """Take these out. Returns those that were not there."""
        newer, older = self._newer, self._older
        if (not newer or newer.keys().isdisjoint(items)) and (not older or older.keys().isdisjoint(items)):
            return items
        return [item for item in items if not (newer.pop(item, False) | older.pop(item, False))]


class Difference:
    def __init__(self) -> None:
        self.stores, self.removals = Backlog(), Backlog()

    def note(self, item: bytes, is_wanted: bool) -> None:
        self.note_all([item], is_wanted)

    def note_all(self, items: Sequence[bytes], is_wanted: bool) -> None:
        """For items that were not so before."""
        unsent, opposite = (self.stores, self.removals) if is_wanted else (self.removals, self.stores)
        unsent.extend(opposite.cancel(items))

    def take_back(self, stores: Sequence[bytes]) -> None:
        self.stores.put_in_front(self.removals.cancel(stores))

    def start_over(self, wanted: Sequence[bytes]) -> None:
        self.stores, self.removals = Backlog(), Backlog()
        self.stores.put_in_front(wanted)
