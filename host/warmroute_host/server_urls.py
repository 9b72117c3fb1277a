"""The addresses of outside servers, as people type them. Each function raises ValueError."""

import re
from urllib.parse import urlsplit

DNS_PREFIX = "dns+"
"""Before a URL, it stands for every address of that URL's host."""

_SCHEMES = ("http", "https", f"{DNS_PREFIX}http")


def clean_server_url(given: str) -> str:
    """Without /v1, and with the scheme in lower case."""
    scheme, mark, rest = given.rstrip("/").removesuffix("/v1").partition("://")
    url = scheme.lower() + mark + rest if mark else scheme
    if "@" in url:
        raise ValueError("a URL cannot hold credentials; set WARMROUTE_VLLM_API_KEY")
    if re.search(r"[,;]\s*((dns\+)?https?://|$)", url):
        raise ValueError("repeat the flag for each URL, or separate them with spaces in the variable")
    if url.startswith(f"{DNS_PREFIX}https://"):
        raise ValueError("dns+ calls each server by its address, which no certificate names; list https:// URLs")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in _SCHEMES and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isascii() or re.search(r"[\s?#]", url):
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8001")
    return url


def check_endpoint(given: str) -> str:
    """Of ZeroMQ."""
    match = re.fullmatch(r"tcp://(?:[\w.*-]+|\[[\w:.]+\]):(\d{1,5})|ipc://.+", given, re.ASCII)
    if not match or not 0 < int(match[1] or 1) < 2**16:
        raise ValueError(f"{given!r} is not an endpoint such as tcp://127.0.0.1:5557")
    return given
