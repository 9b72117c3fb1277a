"""The flags that commands share. Each can also be set by a variable: --grpc-port by WARMROUTE_GRPC_PORT."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from warmroute.cli.keys import KeyWords, read_keys
from warmroute.cli.origins import read_origins
from warmroute_host.logs import LOG_FORMATS
from warmroute_router.config import RouterConfig
from warmroute_router.placement.policies import POLICIES
from warmroute_workers.config import EngineConfig

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

PORT = click.IntRange(0, 65535)
_MAX_CACHE_GIB = 2**20
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Number(click.FloatRange):
    """A range of floats that refuses NaN, which click's own lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def _trimmed(value: Any) -> Any:
    """Less the blanks that a file, a Secret or a paste leaves around a text, or around each of several."""
    if isinstance(value, list | tuple):
        return tuple(map(_trimmed, value))
    return value.removeprefix("\ufeff").strip() if isinstance(value, str) else value


class _Setting(click.Option):
    """A flag that has a variable. Blanks around its value mean nothing, and a blank variable counts as unset."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        value = super().resolve_envvar_value(ctx)
        return value if value and value.strip() else None

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        return super().type_cast_value(ctx, _trimmed(value))


def one_of(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def flag(name: str, *parameter: str, **settings: Any) -> Decorator:
    variable = "WARMROUTE_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *parameter, cls=_Setting, envvar=variable, show_envvar=True, **settings)


def together(*decorators: Decorator) -> Decorator:
    def apply(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def device_flag(*, numbered: bool) -> Decorator:
    """The --device flag. A pool takes every GPU that it sees, so only a single worker may name one."""
    pattern = r"auto|cpu|cuda(:\d+)?" if numbered else "auto|cpu|cuda"
    choices = "auto|cpu|cuda[:N]" if numbered else "auto|cpu|cuda"

    def check(_context: click.Context, _parameter: click.Parameter, value: str) -> str:
        if not re.fullmatch(pattern, value.lower()):
            hint = "" if numbered else "; choose GPUs with CUDA_VISIBLE_DEVICES"
            raise click.BadParameter(f"{value!r} is not one of {choices}{hint}")
        return value.lower()

    return flag("--device", default="auto", metavar=choices, callback=check, help="auto takes a GPU if there is one.")


def redis_flag(*, required: bool) -> Decorator:
    purpose = "The Redis that holds the index." if required else "Use this Redis for the index, not a private one."
    return flag("--redis", "redis_url", metavar="URL", required=required, help=purpose)


def _split_adapters(
    _context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[tuple[str, str], ...]:
    pairs = [value.partition("=") for value in values]
    for value, (name, _, path) in zip(values, pairs, strict=True):
        if not name or not path:
            raise click.BadParameter(f"{value!r} is not of the form NAME=PATH")
    return tuple((name, path) for name, _, path in pairs)


_keys_flag = partial(flag, "--api-key", "api_keys", type=KeyWords(), multiple=True, callback=read_keys)

model_argument = click.argument("model", callback=lambda _context, _parameter, value: _trimmed(value))

optional_model_argument = click.argument(
    "model", default="", required=False, callback=lambda _context, _parameter, value: _trimmed(value)
)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

naming_flags = together(
    flag("--served-model-name", "served_names", multiple=True, help="A name for requests to use, in place of MODEL."),
    flag("--cluster", help="Routers and workers meet under this name.  [default: the first served name]"),
)

router_flags = together(
    flag("--host", default="127.0.0.1", help="The address to listen on."),
    flag("--grpc-port", type=PORT, default=50051, help="0 takes a free port."),
    flag("--http-port", type=PORT, default=8000, help="0 takes a free port."),
    flag("--tls-cert", metavar="FILE", default="", help="Serve gRPC and HTTP over TLS, with this PEM certificate."),
    flag("--tls-key", metavar="FILE", default="", help="The certificate's key, unless its file has that too."),
    _keys_flag(
        metavar="[NAME=]KEY|@FILE",
        help="Admit only callers with one of these keys. Each NAME has its own cache; write GROUP/NAME to share one. "
        "May be repeated. A FILE has one key on each line. There and in the variable, # begins a comment.",
    ),
    flag(
        "--allowed-origin",
        "allowed_origins",
        metavar="URL",
        multiple=True,
        callback=read_origins,
        help="Let web pages from this origin call from a browser (CORS). * allows all. May be repeated.",
    ),
    flag("--policy", type=one_of(*POLICIES), default="warm", help="How prompts are placed."),
    flag("--no-pulls", is_flag=True, help="Never move KV between workers."),
    flag(
        "--max-waiting",
        type=click.IntRange(min=1),
        default=RouterConfig.max_waiting_requests,
        help="Refuse requests while this many have no output yet. Each of --processes takes an even share.",
    ),
    flag("--processes", type=click.IntRange(1, 256), default=1, help="Router processes that share the ports (Linux)."),
    flag("--usage-log", metavar="FILE", default="", help="Append a JSON record of each request. - is standard output."),
)

secret_flag = flag("--cluster-secret", default="", help="Workers admit only routers that have the same one.")

drain_flag = flag(
    "--drain-seconds", type=Number(0, 86_400), default=120, help="After SIGTERM, how long running requests may take."
)

log_flag = flag("--log-format", type=one_of(*LOG_FORMATS), default="plain", help="json makes each line an object.")

engine_flags = together(
    flag("--simulated", is_flag=True, help="Run a time model in place of the weights. Its output means nothing."),
    flag(
        "--dtype",
        type=one_of("auto", *_DTYPE_ALIASES.values(), *_DTYPE_ALIASES),
        default="auto",
        callback=lambda _context, _parameter, value: _DTYPE_ALIASES.get(value, value),
        help="auto is the checkpoint's on a GPU, and float32 on a CPU.",
    ),
    flag("--block-size", type=click.IntRange(min=1), default=16, help="Tokens in a KV block."),
    flag(
        "--hash-unit",
        type=click.IntRange(min=1),
        help="On a model with recurrent layers, let hits end inside a block, at multiples of this.  "
        "[default: the block size]",
    ),
    flag(
        "--kv-cache-tokens",
        type=click.IntRange(min=1),
        help="The size of each worker's KV cache.  [default: what the device's memory allows]",
    ),
    flag(
        "--host-cache-gib",
        type=Number(0, _MAX_CACHE_GIB),
        default=0,
        help="Keep the blocks that each worker evicts in this much host memory, taken at the start. May be a fraction.",
    ),
    flag(
        "--disk-cache",
        metavar="DIR",
        default="",
        callback=lambda _context, _parameter, path: path and os.path.abspath(os.path.expanduser(path)),
        help="Keep blocks in this folder too, where they survive a restart. Workers may share it.",
    ),
    flag(
        "--disk-cache-gib",
        type=Number(0, _MAX_CACHE_GIB, min_open=True),
        help=f"The most that each worker keeps there.  [default: {EngineConfig.disk_cache_gib:g}]",
    ),
    flag("--no-prefix-caching", is_flag=True, help="Compute every prompt in full."),
    flag(
        "--lora",
        "adapters",
        metavar="NAME=PATH",
        multiple=True,
        callback=_split_adapters,
        help="Load a PEFT LoRA adapter, for requests whose model is NAME. May be repeated.",
    ),
    flag(
        "--draft",
        metavar="ngram|MODEL",
        help="Speculate: from the text so far, or with the EAGLE or EAGLE-3 head at this hub name or folder.",
    ),
    flag("--draft-tokens", type=click.IntRange(1, 32), default=3, help="Drafts to verify in a step."),
    flag(
        "--draft-cache",
        type=one_of("lookahead", "drop"),
        help="How an EAGLE head's KV is cached: hashes cover the next token, or hits lose a block.  "
        "With --vllm, give drop if the servers do that.  [default: lookahead]",
    ),
)

caller_key_flag = _keys_flag(metavar="KEY|@FILE", help="The first is sent.")

address_flags = together(
    flag("--host", default="127.0.0.1", help="The router's host."),
    flag("--grpc-port", type=PORT, default=50051, help="The router's gRPC port."),
    caller_key_flag,
    flag("--tls", is_flag=True, help="The router has TLS, with a publicly trusted certificate."),
    flag("--tls-ca", type=click.Path(exists=True, dir_okay=False), help="The router has TLS; trust this certificate."),
)
