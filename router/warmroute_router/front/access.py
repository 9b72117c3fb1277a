"""Decides who a caller is. Both front ends ask here."""

import hashlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from warmroute_host.settings import TenantEntry
from warmroute_proto.errors import UnauthenticatedError, quote
from warmroute_router.observing.trace import as_text
from warmroute_router.tenants import DEFAULT_NAME, ApiKey, Stake, Tenant

logger = logging.getLogger(__name__)


class Access:
    def __init__(self) -> None:
        self._tenants: dict[bytes, Tenant] = {}  # By digest, so that the time a lookup takes says nothing about a key.
        self._anyone = Tenant()
        self._unused_entries: set[str] = set()

    def configure(self, keys: Sequence[ApiKey], entries: Mapping[str, TenantEntry]) -> None:
        """Without keys, everyone is admitted as one tenant. Requests that have been admitted go on as they were."""
        tenants = {key.tenant: _with_entry(key.tenant, entries) for key in keys}
        if len({tenant.account for tenant in tenants.values()}) > 1:
            tenants = {
                known: replace(tenant, stake=Stake(tenant.account, tenant.entry.weight, heeds_priorities=not entries))
                for known, tenant in tenants.items()
            }
        self._tenants = {_digest(key.secret): tenants[key.tenant] for key in keys}
        self._anyone = _with_entry(Tenant(), entries)
        unused = entries.keys() - {DEFAULT_NAME, *(name for each in tenants for name in (each.name, each.group))}
        for name in sorted(unused - self._unused_entries):
            logger.warning("the config's tenant %s is neither the name nor the group of any API key", quote(name))
        self._unused_entries = unused

    @property
    def is_open(self) -> bool:
        return not self._tenants

    def identify(self, headers: Iterable[tuple[str | bytes, str | bytes]]) -> Tenant:
        """`headers` are HTTP's or gRPC's, with names in lower case. Raises UnauthenticatedError."""
        if self.is_open:
            return self._anyone
        offered = [secret for name, value in headers if (secret := _secret_in(as_text(name), as_text(value)))]
        for secret in offered:
            if tenant := self._tenants.get(_digest(secret)):
                return tenant
        if offered:
            raise UnauthenticatedError("the API key is not valid")
        raise UnauthenticatedError('this router needs an API key: send the header "Authorization: Bearer KEY"')


def _secret_in(name: str, value: str) -> str:
    if name == "authorization" and value[:7].lower() == "bearer ":
        return value[7:].strip()
    return value.strip() if name == "x-api-key" else ""


def _with_entry(tenant: Tenant, entries: Mapping[str, TenantEntry]) -> Tenant:
    """The keys under one entry share an account. Under the default entry, each name has its own."""
    for account in filter(None, (tenant.name, tenant.group)):
        if account in entries:
            return replace(tenant, account=account, entry=entries[account])
    return replace(tenant, account=tenant.name or DEFAULT_NAME, entry=entries.get(DEFAULT_NAME, TenantEntry()))


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
