"""API keys as operators write them: `KEY`, `NAME=KEY`, or `GROUP/NAME=KEY` for names that share a cache."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from warmroute_host.settings import TenantEntry
from warmroute_proto.errors import StartError

DEFAULT_NAME = "default"
SEPARATOR_RULE = "commas and semicolons do not separate keys; put each on its own line, or repeat --api-key"

# A base64 key may end in "=", which does not make it a name.
_NAMED = re.compile(r"(?:([\w.@-]{1,64})/)?([\w.@-]{1,64})=(=*[^=].*)", re.ASCII | re.DOTALL)
_SECOND_KEY = re.compile(r"[,;]\s*(?:[\w.@-]{1,64}/)?[\w.@-]{1,64}=+[^=]", re.ASCII)
_SECRET = re.compile(r"[!-~]+")
_LEAST_PADDED_CHARACTERS = 24
"""Of 16 bytes in base64. A shorter text that ends in "=" is a name whose key is missing."""


@dataclass(frozen=True)
class Stake:
    """A tenant's place among others that want the same workers."""

    account: str
    """Keys with the same account share their turns and their limits."""
    weight: float = 1.0
    heeds_priorities: bool = False
    """Whether other accounts' priorities count against its own, as they do where no tenants are configured."""


@dataclass(frozen=True)
class Tenant:
    name: str = ""
    """Empty if the router asks for no key."""
    cache: str = ""
    """Tenants with equal values hit each other's blocks."""
    stake: Stake | None = field(default=None, compare=False)
    """None if there is no other tenant."""
    account: str = field(default="", compare=False)
    entry: TenantEntry = field(default=TenantEntry(), compare=False)
    """What the config says of it."""

    @property
    def group(self) -> str:
        return self.cache[:-1] if self.cache.endswith("/") else ""

    @property
    def is_admin(self) -> bool:
        return self.entry.admin

    def allowed_priority(self, wanted: int) -> int:
        best = self.entry.best_priority
        return wanted if best is None else max(wanted, best)


@dataclass(frozen=True)
class ApiKey:
    tenant: Tenant
    secret: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, whose message never holds the key."""
        if _SECOND_KEY.search(text):
            raise ValueError(SEPARATOR_RULE)
        named = _NAMED.fullmatch(text)
        group, name, secret = named.groups() if named else (None, DEFAULT_NAME, text)
        if not named and "=" in text.rstrip("="):
            raise ValueError("write [[GROUP/]NAME=]KEY without spaces; a name has up to 64 of A-Z, a-z, 0-9 and _.@-")
        if not named and text.endswith("=") and (len(text) < _LEAST_PADDED_CHARACTERS or len(text) % 4):
            raise ValueError('nothing follows the "="; if that is part of the key, write NAME=KEY')
        if not _SECRET.fullmatch(secret):
            raise ValueError("a key must be printable ASCII without spaces, and not empty")
        if secret[0] in "\"'" and secret.endswith(secret[0]):
            raise ValueError("write the key without quotes")
        # The slash keeps a group apart from a name that is spelt the same.
        return cls(Tenant(name, f"{group}/" if group else name), secret)


def check_keys(keys: Iterable[ApiKey]) -> None:
    """Raises StartError."""
    by_name: dict[str, Tenant] = {}
    by_secret: dict[str, Tenant] = {}
    for key in keys:
        # Totals and records go by name, so two tenants of one name would see each other's.
        if by_name.setdefault(key.tenant.name, key.tenant) != key.tenant:
            raise StartError(f"--api-key: the keys of {key.tenant.name!r} differ in their group; use two names")
        other = by_secret.setdefault(key.secret, key.tenant)
        if other != key.tenant:
            raise StartError(f"--api-key: {other.name!r} and {key.tenant.name!r} have the same key")
