"""Reads the values of --api-key, and follows the files among them."""

import os
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import click

from warmroute.cli.lifetime import progress
from warmroute_host.following import Follower
from warmroute_proto.errors import StartError
from warmroute_router.tenants import SEPARATOR_RULE, ApiKey, check_keys

_COMMENT = re.compile(r"(?<!\S)#.*")
_COMMENT_RULE = "a word that starts with # begins a comment, up to the end of its line"

Keys = tuple[ApiKey, ...]


class KeyWords(click.types.StringParamType):
    """The values of --api-key. Its variable may hold a key file's text, so comments there are no keys."""

    def split_envvar_value(self, rv: str) -> list[str]:
        words = [word for line in _lines_without_comments(rv) for word in line.split()]
        if not words:
            raise click.BadParameter(f"the variable has no key; {_COMMENT_RULE}")
        return words


class _Source(NamedTuple):
    keys: Keys
    path: str = ""
    """Of a file that can be read again, as a pipe cannot."""


class GivenKeys(NamedTuple):
    sources: tuple[_Source, ...]

    @property
    def keys(self) -> Keys:
        """As they were at the start."""
        return tuple(key for source in self.sources for key in source.keys)

    async def follow(self, follower: Follower, take: Callable[[Keys], Awaitable[None]]) -> None:
        """Give `take` all keys whenever a file has changed, unless one is bad."""
        paths = [source.path for source in self.sources if source.path]
        if not paths:
            return
        async for keys in follower.changes(self._read_again, self.keys):
            await take(keys)
            progress(f"Read {' and '.join(paths)} again: {len(keys)} keys")

    def _read_again(self) -> Keys:
        try:
            keys = tuple(key for keys, path in self.sources for key in (_read_key_file(path) if path else keys))
        except click.BadParameter as error:
            raise StartError(error.message) from None
        check_keys(keys)
        return keys


def read_keys(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> GivenKeys:
    sources = []
    for number, value in enumerate(values, start=1):
        if value.startswith("@"):
            path = value[1:]
            sources.append(_Source(tuple(_read_key_file(path)), path * os.path.isfile(os.path.expanduser(path))))
        elif value.strip(",;") != value:  # As in "alice=KEY, bob=KEY".
            raise click.BadParameter(f"key {number}: {SEPARATOR_RULE}")
        else:
            sources.append(_Source((_parse_key(value, f"key {number}"),)))
    return GivenKeys(tuple(sources))


def _read_key_file(path: str) -> list[ApiKey]:
    """A file has one key on a line, so that a stray word beside a key is an error and not another key."""
    try:
        text = Path(path).expanduser().read_text(encoding="utf-8")
    except OSError as error:
        raise click.BadParameter(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeError, RuntimeError):
        raise click.BadParameter(f"cannot read {path} as UTF-8 text") from None
    lines = enumerate(_lines_without_comments(text), start=1)
    keys = [_parse_key(line, f"{path}, line {number}") for number, line in lines if line]
    if not keys:  # Serving without a key is never what was meant.
        raise click.BadParameter(f"{path} has no key; {_COMMENT_RULE}")
    return keys


def _lines_without_comments(text: str) -> list[str]:
    """Each line, less its comment and any byte-order mark. Files that were joined have such marks in the middle."""
    lines = [line.removeprefix("\ufeff") for line in text.splitlines()]
    return [_COMMENT.sub("", line).strip() for line in lines]


def _parse_key(text: str, place: str) -> ApiKey:
    try:
        return ApiKey.parse(text)
    except ValueError as error:
        raise click.BadParameter(f"{place}: {error}") from None
