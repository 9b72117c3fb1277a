"""The limit on open files, of which each connection takes one.

    0 ..................... limit - 64 ......... limit - 32 ......... limit
    '- callers and their jobs -' '- callers, to refuse -' '- Redis, links, logs -'

A new descriptor always gets the lowest free number. So that number tells how full the table is, without any counting.
"""

import errno
import os
import resource
from contextlib import suppress

RESERVE_FOR_REFUSALS = 64
RESERVE_FOR_UPKEEP = 32

_ROOMY_FILES = 256
"""Under a lower limit the reserves shrink with it, or no caller could connect at all."""
_ENOUGH_FILES = 2**20
"""Some systems allow any number, and a program that we start may go through them all."""


def raise_file_limit() -> None:
    """The usual limit is 1,024, and any process may raise its own. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a further cap, which it does not tell.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def lies_in_reserve(descriptor: int, reserve: int) -> bool:
    limit = file_limit()
    return 0 < limit <= descriptor + reserve * min(limit / _ROOMY_FILES, 1)


def has_files_beyond(reserve: int) -> bool:
    try:
        descriptor = os.open(os.devnull, os.O_RDONLY)
    except OSError:
        return False
    os.close(descriptor)
    return not lies_in_reserve(descriptor, reserve)


def is_for_lack_of_files(error: Exception) -> bool:
    """A name's lookup hides that cause."""
    return getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE) or not has_files_beyond(0)
