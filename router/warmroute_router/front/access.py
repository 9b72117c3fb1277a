"""Decides who a caller is. Both front ends ask here."""

import hashlib
from collections.abc import Iterable

from warmroute_proto.errors import StartError, UnauthenticatedError
from warmroute_router.tenants import ApiKey, Tenant

_ANYONE = Tenant()


class Access:
    def __init__(self, keys: Iterable[ApiKey]) -> None:
        """Without keys, everyone is admitted as one tenant. Raises StartError."""
        # By digest, so that the time a lookup takes says nothing about a key.
        self._tenants: dict[bytes, Tenant] = {}
        by_name: dict[str, Tenant] = {}
        for key in keys:
            # Totals and records go by name, so two tenants of one name would see each other's.
            if by_name.setdefault(key.tenant.name, key.tenant) != key.tenant:
                raise StartError(f"--api-key: the keys of {key.tenant.name!r} differ in their group; use two names")
            other = self._tenants.setdefault(_digest(key.secret), key.tenant)
            if other != key.tenant:
                raise StartError(f"--api-key: {other.name!r} and {key.tenant.name!r} have the same key")

    @property
    def is_open(self) -> bool:
        return not self._tenants

    def identify(self, headers: Iterable[tuple[str | bytes, str | bytes]]) -> Tenant:
        """`headers` are HTTP's or gRPC's, with names in lower case. Raises UnauthenticatedError."""
        if self.is_open:
            return _ANYONE
        offered = [secret for name, value in headers if (secret := _secret_in(_text(name), _text(value)))]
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


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
