"""Reads --allowed-origin, however it is typed, into origins as browsers send them."""

import re
from urllib.parse import urlsplit

import click

_DEFAULT_PORTS = {"http": 80, "https": 443}
_WORD = re.compile(r"""[^\s,;"'\ufeff]+""")
_FORM = "write an origin as https://chat.example.com or http://localhost:3000, or * for all"


def read_origins(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    """A value may list several, with commas or as the JSON list that vLLM's own flag takes."""
    words = [word for word in _WORD.findall(" ".join(values)) if word not in ("[", "]", "[]")]
    return tuple(dict.fromkeys(map(_origin_of, words)))


def _origin_of(word: str) -> str:
    if word == "*":
        return word
    try:
        url = urlsplit(word)
        host = (url.hostname or "").encode("idna").decode()
        port = "" if url.port in (None, _DEFAULT_PORTS.get(url.scheme)) else f":{url.port}"
    except ValueError:
        raise click.BadParameter(f"{word!r} is not a URL; {_FORM}") from None
    if not url.scheme or not host:
        raise click.BadParameter(f"{word!r} lacks a scheme or a host; {_FORM}")
    if "*" in host or url.username or url.path.strip("/") or url.query or url.fragment:
        raise click.BadParameter(f"{word!r} has more than a scheme, a host and a port; {_FORM}")
    return f"{url.scheme}://[{host}]{port}" if ":" in host else f"{url.scheme}://{host}{port}"
