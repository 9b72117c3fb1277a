"""The flag --config, and how a running command follows its file."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

import click

from warmroute.cli.flags import flag
from warmroute.cli.lifetime import progress
from warmroute_host.following import Follower
from warmroute_host.settings import Settings, read_settings
from warmroute_proto.errors import StartError

Taker = Callable[[Settings], Awaitable[None]]


class ConfigFile(NamedTuple):
    path: str = ""
    """Empty without the flag."""
    settings: Settings = Settings()
    """As they were at the start."""

    async def follow(self, follower: Follower, *takers: Taker) -> None:
        """Give each taker every later version that is good."""
        if not self.path:
            return
        async for settings in follower.changes(partial(read_settings, self.path), self.settings):
            for take in takers:
                await take(settings)
            progress(f"Read {self.path} again")


def _read(_context: click.Context, _parameter: click.Parameter, path: str | None) -> ConfigFile:
    try:
        return ConfigFile(path, read_settings(path)) if path else ConfigFile()
    except StartError as error:
        raise click.BadParameter(str(error)) from None


config_flag = flag("--config", metavar="FILE", callback=_read, help="Servers, models and tenants, in YAML.")
