"""The flags that put `serve` and `worker` in front of vLLM servers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import click
import msgspec
from click.core import ParameterSource

from warmroute.cli.flags import flag, together
from warmroute.cli.tls_flags import read_authority_file
from warmroute_host.server_urls import DNS_PREFIX, check_endpoint, clean_server_url
from warmroute_host.settings import Role, ServerEntry, Settings
from warmroute_host.sockets import is_loopback, join_address
from warmroute_index.layout import DraftMode
from warmroute_servers.backend import Server

_NEEDS_SERVERS = "needs --vllm or --server"
_FOR_VLLM = {"vllm_events", "vllm_replay", "vllm_api_key", "server_tls_ca", "tokenizer", "revision"}
_FOR_OUR_ENGINES = {
    *("workers", "ray", "device", "simulated", "dtype", "adapters", "draft", "draft_tokens"),
    *("block_size", "hash_unit", "kv_cache_tokens", "no_prefix_caching"),
    *("host_cache_gib", "disk_cache", "disk_cache_gib"),
}


_FOR_ONE_MODEL = (
    ("served_names", "--served-model-name", "aliases"),
    ("tokenizer", "--tokenizer", "each one's tokenizer"),
    ("revision", "--revision", "each one's tokenizer"),
)


def _cleaned(clean: Callable[[str], str], values: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(map(clean, values))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _check_urls(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    urls = _cleaned(clean_server_url, values)
    for url in urls:
        if urls.count(url) > 1:
            raise click.BadParameter(f"{url} is given twice")
    return urls


def _check_endpoints(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    return _cleaned(check_endpoint, values)


def _check_key(_context: click.Context, _parameter: click.Parameter, value: str | None) -> str:
    if not (key := value or "").isprintable():
        raise click.BadParameter("it holds a control character")
    return key


tokenizer_flags = together(
    flag("--tokenizer", metavar="NAME", help="For vLLM: read the tokenizer and configs from this hub name or folder."),
    flag("--revision", help="For vLLM: the hub branch, tag or commit to read them from."),
)

vllm_flags = together(
    flag(
        "--server",
        metavar="URL",
        multiple=True,
        callback=_check_urls,
        help="Use this server as a worker. dns+http://NAME:PORT stands for every address of NAME. May be repeated.",
    ),
    flag(
        "--prefill-server",
        metavar="URL",
        multiple=True,
        callback=_check_urls,
        help="Like --server, for a vLLM server that only computes long, cold prompts for the others.",
    ),
    flag(
        "--vllm",
        metavar="URL",
        multiple=True,
        callback=_check_urls,
        help="Like --server, but `worker` relays the requests, so routers need not reach the URL.",
    ),
    flag(
        "--vllm-events",
        metavar="ENDPOINT",
        multiple=True,
        callback=_check_endpoints,
        help="Its KV events; one for each server.  [default: what the server says]",
    ),
    flag(
        "--vllm-replay",
        metavar="ENDPOINT",
        multiple=True,
        callback=_check_endpoints,
        help="Its replay socket; one for each server.  [default: what the server says]",
    ),
    flag("--vllm-api-key", metavar="KEY", callback=_check_key, help="The --api-key of the vLLM servers."),
    flag(
        "--server-tls-ca",
        metavar="FILE",
        callback=read_authority_file,
        help="For https:// servers, trust the PEM certificates in this file, and not the system's.",
    ),
    tokenizer_flags,
)


def server_flag_in_use(given: dict[str, Any]) -> str:
    """--server or --vllm. One that was typed goes before the other's variable."""
    if not (given["server"] and given["vllm"]):
        return "--server" if given["server"] else "--vllm"
    source_of = click.get_current_context().get_parameter_source
    if source_of("server") is source_of("vllm"):
        raise click.UsageError("name the servers with --server or with --vllm, not with both")
    return "--server" if source_of("server") is ParameterSource.COMMANDLINE else "--vllm"


def uses_servers(given: dict[str, Any]) -> bool:
    config = given["config"]
    has_flags = given["server"] or given["vllm"] or given["prefill_server"]
    return bool(has_flags or config.settings.servers or (config.path and not given["model"]))


def uses_engines(given: dict[str, Any]) -> bool:
    """Whether to run the built-in engine. Beside outside servers, only `serve` does, and only if it is told to."""
    return not uses_servers(given) or any(_is_typed(name) for name in ("workers", "ray") if name in given)


def check_flags_fit(given: dict[str, Any]) -> None:
    """Refuses flags that would do nothing; a variable may be meant for another command."""
    used = server_flag_in_use(given) if given["server"] or given["vllm"] else "--config"
    if given["prefill_server"] and used == "--config" and not given["config"].path:
        used = "--prefill-server"
    if uses_engines(given) and not given["model"]:
        raise click.UsageError("give a MODEL to run, or name servers with --server or --config")
    for parameter in click.get_current_context().command.params:
        if parameter.name in _FOR_OUR_ENGINES and not uses_engines(given) and _is_typed(parameter.name):
            raise click.UsageError(
                f"{parameter.opts[0]} does not go with {used}, whose servers have their own settings"
            )
        if parameter.name in _FOR_VLLM and not uses_servers(given) and _is_typed(parameter.name):
            raise click.UsageError(f"{parameter.opts[0]} {_NEEDS_SERVERS}")
    urls = given["server"] if used == "--server" else given["vllm"]
    for name in ("events", "replay"):
        if (urls or _is_typed(f"vllm_{name}")) and len(given[f"vllm_{name}"]) not in (0, len(urls)):
            raise click.UsageError(f"give one --vllm-{name} for each {server_flag_in_use(given)}, in the same order")
    if twice := set(urls).intersection(given["prefill_server"]):
        raise click.UsageError(f"{min(twice)} is given both as {used} and as --prefill-server")
    if given["prefill_server"] and used == "--vllm":
        raise click.UsageError("--prefill-server goes with --server, not with --vllm")
    urls += given["prefill_server"]
    has_https = given["config"].path or any(urlsplit(url).scheme == "https" for url in urls)
    if _is_typed("server_tls_ca") and not has_https:
        raise click.UsageError("--server-tls-ca needs a server whose URL starts with https://")


def check_model_flags(given: dict[str, Any]) -> None:
    for name, flag_name, field in _FOR_ONE_MODEL:
        if given[name] and not given["model"]:
            raise click.UsageError(f"{flag_name} needs MODEL; for several models, give {field} in the --config file")


class ServerFlags:
    """Makes the list of outside servers from the flags, and from any version of the config file."""

    def __init__(self, given: dict[str, Any]) -> None:
        draft_mode = DraftMode(given["draft_cache"] or DraftMode.NONE)
        self._blank = Server("", None, None, given["vllm_api_key"], draft_mode, given["server_tls_ca"])
        urls = given[server_flag_in_use(given).removeprefix("--")]
        events, replays = (given[name] or [None] * len(urls) for name in ("vllm_events", "vllm_replay"))
        self._entries = [
            ServerEntry(url, events=endpoint, replay=replay)
            for url, endpoint, replay in zip(urls, events, replays, strict=False)
        ]
        self._entries += [ServerEntry(url, role=Role.PREFILL) for url in given["prefill_server"]]

    def list_with(self, settings: Settings) -> tuple[Server, ...]:
        """The file's entry for a URL goes before the flag's."""
        entries = {entry.url: entry for entry in (*self._entries, *settings.servers)}
        return tuple(replace(self._blank, **msgspec.structs.asdict(entry)) for entry in entries.values())


def check_worker_servers(given: dict[str, Any], servers: tuple[Server, ...], *, relays: bool) -> None:
    """Refuses what a `worker` cannot do for these servers."""
    if relays:
        if len(servers) > 1 or servers[0].url.startswith(DNS_PREFIX):
            raise click.UsageError("a worker takes one --vllm; run one for each server, or name them with --server")
        return
    if given["name"] and (len(servers) != 1 or servers[0].url.startswith(DNS_PREFIX)):
        raise click.UsageError("--name labels one server; without it, each is named by its address")
    if given["vllm_api_key"] and not given["cluster_secret"]:
        raise click.UsageError("--server gives routers the --vllm-api-key, so it needs --cluster-secret")
    for server in servers:
        if _is_local(urlsplit(server.url).hostname or "") and not _is_local(given["host"]):
            problem = f"routers on other machines cannot call {server.url}"
            raise click.UsageError(f"{problem}; give an address that they can, or relay with --vllm")


def _is_typed(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _is_local(host: str) -> bool:
    return is_loopback(join_address(host, 0))
