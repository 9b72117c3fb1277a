"""Which model a request's `model` stands for.

Rules:

- A name that a model has goes before any alias, and so does one that the config or a model still loading has. One
  that a model once had goes before any pattern. So no pattern can send a request for a model that is away to another.
- Of two models with one name, one whose workers have all been removed goes last. Then one whose first name it is goes
  first. An outage moves no name.
- Of two aliases that match, an exact one goes first, and then the one with more text.
"""

from collections.abc import Container, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Generic, NamedTuple, Protocol, TypeVar

from warmroute_host.settings import ModelEntry
from warmroute_proto.errors import InvalidRequestError, UnavailableError, UnknownModelError, quote

_MAX_MATCHED_CHARACTERS = 256


class Named(Protocol):
    name: str

    @property
    def names(self) -> list[str]: ...

    @property
    def is_present(self) -> bool: ...


_Model = TypeVar("_Model", bound=Named)


class _Pattern(NamedTuple):
    glob: str
    target: str


class Names(Generic[_Model]):
    def __init__(
        self,
        models: Iterable[_Model],
        default: _Model | None,
        entries: Mapping[str, ModelEntry],
        loading: Mapping[str, str],
        former: Container[str] = (),
    ) -> None:
        """`loading` has, by name, why a model that has workers cannot be served yet."""
        ranked = sorted(models, key=lambda model: (model is not default, not model.is_present, model.name))
        claims = [(name, model) for model in ranked for name in model.names]
        claims.sort(key=lambda claim: (claim[1] is not default, not claim[1].is_present, claim[0] != claim[1].name))
        self.models: dict[str, _Model] = {}
        for name, model in claims:
            self.models.setdefault(name, model)
        self._loading = loading
        self._former = former
        self._reserved = {*self.models, *entries, *loading}
        aliases = [(alias, name) for name, entry in entries.items() for alias in entry.aliases]
        self.aliases = {alias: name for alias, name in aliases if "*" not in alias and alias not in self._reserved}
        """The exact ones, each with the name that it stands for."""
        aliases.sort(key=lambda pair: -len(pair[0].replace("*", "")))
        self._patterns = [_Pattern(_as_glob(alias), name) for alias, name in aliases if "*" in alias]
        is_alone = len({model.name for model in ranked} | loading.keys()) == 1
        self._default_name = ranked[0].name if ranked and (default or is_alone) else ""

    def resolve(self, given: str) -> str:
        """The name for replies and records. One that stands for nothing comes back as it is."""
        if not given:
            return self._default_name
        if given in self._reserved or len(given) > _MAX_MATCHED_CHARACTERS:
            return given
        if given in self.aliases:
            return self.aliases[given]
        if given in self._former:
            return given
        return next((pattern.target for pattern in self._patterns if fnmatchcase(given, pattern.glob)), given)

    def pick(self, given: str) -> _Model:
        """Raises ServingError."""
        name = self.resolve(given)
        if model := self.models.get(name):
            return model
        if name in self._loading:
            raise UnavailableError(f"{quote(name)} cannot be served yet: {self._loading[name]}")
        if not self.models:
            raise UnavailableError("no model has a worker yet")
        served = ", ".join(map(repr, self.models))
        if not name:
            raise InvalidRequestError(f"several are served here, so name one of {served}", field="model")
        if name in self._reserved or name != given:
            raise UnavailableError(f"{quote(name)} is in the config, but no server runs it; they run {served}")
        raise UnknownModelError(f"{quote(name)} is not served here; use {served}", field="model")


def _as_glob(alias: str) -> str:
    """Only * is special. Claude Code's names may end in [1m]."""
    return alias.replace("[", "[[]").replace("?", "[?]")
