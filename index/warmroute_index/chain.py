"""The unbroken prefixes that one full-attention group holds, by hash unit.

A unit is *held* while an entry covers it, and *unbroken* while it and all its ancestors are held. Evicting a parent
thus breaks off its descendants until it returns. Changes are reported parents first as units become unbroken, and
children first as they stop being so.

Held units are kept in *runs*, each unit the parent of the next, so that most cost one place in one table.
"""

from collections.abc import Iterable, Sequence
from itertools import repeat

import msgspec

_MAX_RUN_UNITS = 256
"""Cutting a run takes time in proportion to its length."""


class _Run(msgspec.Struct, eq=False, gc=False):
    units: list[bytes]
    parent: bytes | None
    is_unbroken: bool


class Chain:
    def __init__(self) -> None:
        self._runs: dict[bytes, _Run] = {}  # By held unit.
        self._branches: dict[bytes | None, dict[_Run, None]] = {}  # By their parent, which need not be held.
        self._spare_entries: dict[bytes, int] = {}

    def is_unbroken(self, digest: bytes) -> bool:
        return digest in self._runs and self._runs[digest].is_unbroken

    def unbroken(self) -> list[bytes]:
        """Parents first."""
        return [unit for run in self._below(None) for unit in run.units]

    def add(self, units: Sequence[bytes], parent: bytes | None) -> list[bytes]:
        """Count one more entry on each unit of a run. Returns the units that have become unbroken."""
        mended: list[bytes] = []
        if self._runs.keys().isdisjoint(units) and self._branches.keys().isdisjoint(units):
            for at in range(0, len(units), _MAX_RUN_UNITS):
                mended += self._attach(units[at : at + _MAX_RUN_UNITS], units[at - 1] if at else parent)
            return mended
        for digest, before in zip(units, [parent, *units], strict=False):
            if digest in self._runs:
                self._spare_entries[digest] = self._spare_entries.get(digest, 0) + 1
            elif self._attach([digest], before):
                mended += [digest, *self._mark_below(digest, is_unbroken=True)]
        return mended

    def remove(self, digests: Iterable[bytes]) -> list[bytes]:
        """Count one entry less on each unit that is held. Returns the units that are no longer unbroken."""
        runs, branches, spare_entries = self._runs, self._branches, self._spare_entries
        lost: list[bytes] = []
        for digest in digests:
            if digest in spare_entries:
                if left := spare_entries.pop(digest) - 1:
                    spare_entries[digest] = left
            elif (run := runs.pop(digest, None)) is not None:
                if run.units[-1] != digest:
                    self._cut_after(run, digest)
                if run.is_unbroken:
                    if digest in branches:
                        lost += reversed(self._mark_below(digest, is_unbroken=False))
                    lost.append(digest)
                run.units.pop()
                if not run.units:
                    del branches[run.parent][run]
                    if not branches[run.parent]:
                        del branches[run.parent]
        return lost

    def _attach(self, units: Sequence[bytes], parent: bytes | None) -> Sequence[bytes]:
        """Hold new units. Returns them if they are unbroken."""
        run = None if parent is None else self._runs.get(parent)
        if run is None or run.units[-1] != parent or len(run.units) + len(units) > _MAX_RUN_UNITS:
            run = self._start_run(parent, is_unbroken=parent is None or self.is_unbroken(parent))
        self._extend(run, units)
        return units if run.is_unbroken else ()

    def _cut_after(self, run: _Run, digest: bytes) -> None:
        at = run.units.index(digest) + 1
        self._extend(self._start_run(digest, is_unbroken=run.is_unbroken), run.units[at:])
        del run.units[at:]

    def _start_run(self, parent: bytes | None, *, is_unbroken: bool) -> _Run:
        run = _Run([], parent, is_unbroken)
        self._branches.setdefault(parent, {})[run] = None
        return run

    def _extend(self, run: _Run, units: Sequence[bytes]) -> None:
        run.units += units
        self._runs.update(zip(units, repeat(run)))

    def _mark_below(self, digest: bytes, *, is_unbroken: bool) -> list[bytes]:
        """For the last unit of a run. Returns the units concerned, parents first."""
        units: list[bytes] = []
        for run in self._below(digest):
            run.is_unbroken = is_unbroken
            units += run.units
        return units

    def _below(self, parent: bytes | None) -> list[_Run]:
        """The runs that descend from `parent` without a hole, parents first."""
        runs = [*self._branches.get(parent, ())]
        for run in runs:
            for branches in filter(None, map(self._branches.get, run.units)):
                runs += branches
        return runs
