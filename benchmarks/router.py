"""What `warmroute serve --vllm` costs, beside the real vllm-router. Live, in front of four stand-in vLLM servers.

Our CPU time is that of every process that `serve` starts, Redis included. Contenders take turns in short rounds.
Everything listens on loopback, and `vllm-router` must be on PATH.

Name rows to run only those. The start of a name, such as `chunks`, stands for all rows that have it.
"""

import gc
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

import click
import uvloop
from costs.apis import AGENT_APIS, COMPLETIONS
from costs.conversations import STEP_TOKENS
from costs.model import model_folder
from costs.rows.chunks import measure_chunks
from costs.rows.first_token import measure_first_token
from costs.rows.gaps import measure_gaps
from costs.rows.ids import measure_cold_ids, measure_warm_ids
from costs.rows.processes import measure_processes
from costs.rows.prose import measure_prose
from costs.rows.turns import measure_turns
from costs.stage import Settings, Stage
from costs.texts import Texts
from rig import KEY
from tokenizers import Tokenizer

from warmroute_router.intake.prompts import cache_key
from warmroute_router.tenants import Tenant

Row = Callable[[Stage], Awaitable[list[bool]]]

_TENANTS = "tenants: {default: {requests_per_minute: 1000000, tokens_per_minute: 10000000000, concurrency: 10000}}"

GROUPS: list[dict[str, Row]] = [
    {f"chunks-{api.name}": partial(measure_chunks, api) for api in (*AGENT_APIS, COMPLETIONS)},
    {f"turn-{api.name}": partial(measure_turns, api) for api in AGENT_APIS},
    {"ids-warm": measure_warm_ids},
    {"ids-cold": measure_cold_ids},
    {f"first-token-{api.name}": partial(measure_first_token, api) for api in AGENT_APIS},
    {"processes": measure_processes},
    {"text": measure_prose},
    {"gaps": measure_gaps},
]
"""The rows of a group share a stage."""
ROW_NAMES = [name for group in GROUPS for name in group]


def choose_groups(names: tuple[str, ...]) -> list[dict[str, Row]]:
    for name in names:
        if not any(row_name.startswith(name) for row_name in ROW_NAMES):
            raise click.UsageError(f"no row is called {name}; there are {', '.join(ROW_NAMES)}")
    return [{name: row for name, row in group.items() if not names or name.startswith(names)} for group in GROUPS]


async def run_group(rows: dict[str, Row], settings: Settings) -> list[str]:
    """Returns the rows that failed or missed a target."""
    async with AsyncExitStack() as stack:
        stage = Stage(settings, stack)
        return [name for name, row in rows.items() if not await run_row(name, row, stage)]


async def run_row(name: str, row: Row, stage: Stage) -> bool:
    print(f"{name}:", flush=True)
    started = time.monotonic()
    gc.collect()
    try:
        is_met = all(await row(stage))
    except click.ClickException as error:
        print(f"{name} FAILED: {error.message.strip()}")
        is_met = False
    print(f"  (took {time.monotonic() - started:.0f} s, at a load average of {os.getloadavg()[0]:.1f})", flush=True)
    return is_met


@click.command(help=__doc__, epilog=f"Rows: {', '.join(ROW_NAMES)}.", context_settings={"show_default": True})
@click.argument("names", metavar="[ROW]...", nargs=-1)
@click.option("--rounds", default=5, type=click.IntRange(min=1), help="For a first token, each is 90 turns.")
@click.option("--template", default="qwen3_coder", help="One of the published chat templates in the trl package.")
@click.option(
    "--new-tokens",
    default=STEP_TOKENS,
    type=click.IntRange(100, 2000),
    help="What an agent's turn adds, on average. Turns keep their mean length.",
)
@click.option("--serve-flags", default="", help="More flags for `warmroute serve`.")
@click.option("--with-tenants", is_flag=True, help="Give warmroute two keys, and every limit, out of reach.")
@click.option("--scale-out", is_flag=True, help="Open the servers' /render routes, which vllm-router then calls.")
def main(
    names: tuple[str, ...],
    rounds: int,
    template: str,
    new_tokens: int,
    serve_flags: str,
    with_tenants: bool,
    scale_out: bool,
) -> None:
    groups = choose_groups(names)
    if not shutil.which("vllm-router"):
        raise click.ClickException("vllm-router must be on PATH; `make bench BENCHMARKS=router` sees to that")
    gc.disable()  # A pause in the callers would look like a slow router.
    with model_folder(template) as model, tempfile.NamedTemporaryFile("w") as config:
        texts = Texts(Tokenizer.from_file(f"{model}/tokenizer.json"))
        flags = shlex.split(serve_flags)
        salt = cache_key(Tenant("one", cache="one"), "") if with_tenants else ""
        if with_tenants:
            config.write(_TENANTS)
            config.flush()
            flags += [f"--config={config.name}", f"--api-key=one={KEY}", "--api-key=two=unused"]
        settings = Settings(model, texts, rounds, new_tokens, tuple(flags), scale_out, salt)
        missed = [name for rows in groups for name in uvloop.run(run_group(rows, settings))]
    if missed:
        sys.exit(f"These rows failed or missed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
