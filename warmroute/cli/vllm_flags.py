"""The flags that put `serve` and `worker` in front of vLLM servers."""

import re
from typing import Any
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from warmroute.cli.flags import flag, together
from warmroute_index.layout import DraftMode
from warmroute_servers.backend import Server

_FOR_VLLM = {"vllm_events", "vllm_replay", "vllm_api_key", "tokenizer", "revision"}
_FOR_OUR_ENGINES = {
    *("workers", "ray", "device", "simulated", "dtype", "adapters", "draft", "draft_tokens"),
    *("block_size", "hash_unit", "kv_cache_tokens", "no_prefix_caching"),
}


def _check_urls(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    urls = tuple(value.rstrip("/").removesuffix("/v1") for value in values)
    for url in urls:
        if "@" in url:
            raise click.BadParameter("a URL cannot hold credentials; set WARMROUTE_VLLM_API_KEY")
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not url.isascii() or re.search(r"[\s?#]", url):
            raise click.BadParameter(f"{url!r} is not a URL such as http://127.0.0.1:8001")
        if urls.count(url) > 1:
            raise click.BadParameter(f"{url} is given twice")
    return urls


def _check_endpoints(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    for value in values:
        match = re.fullmatch(r"tcp://(?:[\w.*-]+|\[[\w:.]+\]):(\d{1,5})|ipc://.+", value, re.ASCII)
        if not match or not 0 < int(match[1] or 1) < 2**16:
            raise click.BadParameter(f"{value!r} is not an endpoint such as tcp://127.0.0.1:5557")
    return values


def _check_key(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str:
    if not (key := (value or "").strip()).isprintable():
        raise click.BadParameter("it holds a control character")
    return key


tokenizer_flags = together(
    flag("--tokenizer", metavar="NAME", help="For vLLM: read the tokenizer and configs from this hub name or folder."),
    flag("--revision", help="For vLLM: the hub branch, tag or commit to read them from."),
)

vllm_flags = together(
    flag("--vllm", metavar="URL", multiple=True, callback=_check_urls, help="Use this vLLM server as a worker."),
    flag(
        "--vllm-events",
        metavar="ENDPOINT",
        multiple=True,
        callback=_check_endpoints,
        help="Its KV events; one for each --vllm.  [default: what the server says]",
    ),
    flag(
        "--vllm-replay",
        metavar="ENDPOINT",
        multiple=True,
        callback=_check_endpoints,
        help="Its replay socket; one for each --vllm.  [default: what the server says]",
    ),
    flag("--vllm-api-key", metavar="KEY", callback=_check_key, help="The --api-key of the vLLM servers."),
    tokenizer_flags,
)


def vllm_servers(given: dict[str, Any]) -> tuple[Server, ...]:
    """The servers of --vllm. Refuses flags that would do nothing; a variable may be meant for another command."""
    context = click.get_current_context()
    urls = given["vllm"]
    for parameter in context.command.params:
        is_misplaced = parameter.name in (_FOR_OUR_ENGINES if urls else _FOR_VLLM)
        if is_misplaced and context.get_parameter_source(parameter.name or "") is ParameterSource.COMMANDLINE:
            problem = "does not go with --vllm, whose servers have their own settings" if urls else "needs --vllm"
            raise click.UsageError(f"{parameter.opts[0]} {problem}")
    for name in ("events", "replay"):
        if urls and len(given[f"vllm_{name}"]) not in (0, len(urls)):
            raise click.UsageError(f"give one --vllm-{name} for each --vllm, in the same order")
    events, replays = (given[name] or [None] * len(urls) for name in ("vllm_events", "vllm_replay"))
    draft_mode = DraftMode(given["draft_cache"] or DraftMode.NONE)
    return tuple(
        Server(url, endpoint, replay, given["vllm_api_key"], draft_mode)
        for url, endpoint, replay in zip(urls, events, replays, strict=False)
    )
