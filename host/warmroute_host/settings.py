"""The file of `--config`: servers, models and tenants. Each command reads all of it, and uses its own part."""

from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from warmroute_host.server_urls import check_endpoint, clean_server_url
from warmroute_host.typed_yaml import FieldError, read_yaml
from warmroute_proto.errors import StartError, quote

_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_Limit = Annotated[int, Meta(ge=1, le=2**50)]


class Role(StrEnum):
    BOTH = "both"
    PREFILL = "prefill"


class ServerEntry(Struct, frozen=True):
    SHORT_FORM: ClassVar = "url"

    url: str
    role: Role = Role.BOTH
    p2p_port: Annotated[int, Meta(ge=1, le=65_535)] | None = None
    """Where peers pull its KV from."""
    events: str | None = None
    """As --vllm-events."""
    replay: str | None = None

    def __post_init__(self) -> None:
        for name, clean in (("url", clean_server_url), ("events", check_endpoint), ("replay", check_endpoint)):
            try:
                if value := getattr(self, name):
                    force_setattr(self, name, clean(value))
            except ValueError as error:
                raise FieldError(str(error), name) from None


class Prices(Struct, frozen=True):
    """For a million tokens."""

    input: Decimal
    output: Decimal = Decimal(0)
    cached_input: Decimal | None = None
    """None is the price of `input`."""

    def __post_init__(self) -> None:
        for name in self.__struct_fields__:
            if (getattr(self, name) or 0) < 0:
                raise FieldError("a price cannot be negative", name)


class ModelEntry(Struct, frozen=True):
    aliases: tuple[str, ...] = ()
    """Other names for it, in which * stands for any text."""
    tokenizer: str | None = None
    """A hub name or a folder, in place of the one that its servers name."""
    prices: Prices | None = None


class TenantEntry(Struct, frozen=True):
    """None is no limit."""

    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    concurrency: _Limit | None = None
    weight: Annotated[float, Meta(ge=0.001, le=1_000_000)] = 1.0
    models: tuple[str, ...] | None = None
    best_priority: Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)] | None = None
    admin: bool = False


class Settings(Struct, frozen=True):
    servers: tuple[ServerEntry, ...] = ()
    models: dict[str, ModelEntry] = {}
    """By a name that the servers give."""
    tenants: dict[str, TenantEntry] = {}
    """By a key's name or group. "default" covers the rest."""

    def __post_init__(self) -> None:
        urls = set()
        for at, server in enumerate(self.servers):
            if server.url in urls:
                raise FieldError(f"{server.url} is given twice", "servers", at)
            urls.add(server.url)
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for at, alias in enumerate(model.aliases):
                if owners.setdefault(alias, name) != name:
                    problem = f"{quote(alias)} already names {quote(owners[alias])}"
                    raise FieldError(problem, "models", name, "aliases", at)


def read_settings(path: str) -> Settings:
    """Raises StartError."""
    try:
        content = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise StartError(f"cannot read {path}: {error.strerror}") from None
    try:
        return read_yaml(content, Settings)
    except ValueError as error:
        hint = "; the file has no-break spaces, which YAML takes for letters" * (_NO_BREAK_SPACE in content)
        raise StartError(f"{path}: {error}{hint}") from None
