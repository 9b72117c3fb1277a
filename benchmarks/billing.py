"""`warmroute usage` on a million records, plain and gzipped: its time and its peak memory."""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import msgspec
from rig import verdict

from warmroute_proto.replies import PromptUsage
from warmroute_router.observing.records import Outcome, UsageRecord

DISTINCT_RECORDS = 10_000
MODELS = [f"model-{number}" for number in range(20)]


def make_record(rng: random.Random) -> UsageRecord:
    tokens = rng.randrange(1, 100_000)
    cached = rng.randrange(tokens)
    return UsageRecord(
        time=f"2026-{rng.randint(1, 12):02}-15T14:50:19.313Z",
        id=rng.randbytes(16).hex(),
        route="/v1/chat/completions",
        key_name=f"team-{rng.randrange(50)}",
        model=rng.choice(MODELS),
        outcome=Outcome.OK,
        prompt_tokens=tokens,
        cached_tokens=cached,
        completion_tokens=rng.randrange(2000),
        is_estimate=rng.random() < 0.01,
        seconds=round(rng.random(), 6),
        first_token_seconds=round(rng.random(), 6),
        failovers=0,
        prompts=[PromptUsage(tokens, cached, cached, "10.0.0.1:8000")],
    )


def measure(log: Path, config: Path) -> tuple[float, float, int]:
    """Seconds, MiB at the peak, and the prompt tokens that were billed."""
    command = [sys.executable, "-m", "warmroute", "usage", str(log), f"--config={config}", "--by-month", "--json"]
    with tempfile.TemporaryFile() as output:
        started_at = time.monotonic()
        process = subprocess.Popen(command, stdout=output)
        _, process.returncode, used = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started_at
        output.seek(0)
        return seconds, used.ru_maxrss / 1024, sum(row["prompt_tokens"] for row in json.load(output)["rows"])


@click.command()
@click.option("--records", default=1_000_000)
def main(records: int) -> None:
    rng = random.Random(0)
    batch = [make_record(rng) for _ in range(DISTINCT_RECORDS)]
    lines = "".join(json.dumps(msgspec.to_builtins(record)) + "\n" for record in batch).encode()
    repeats = records // DISTINCT_RECORDS
    met = []
    with tempfile.TemporaryDirectory() as folder:
        config, log = Path(folder, "warmroute.yaml"), Path(folder, "usage")
        prices = {"prices": {"input": 0.2, "cached_input": 0.02, "output": 0.6}}
        config.write_text(json.dumps({"models": dict.fromkeys(MODELS, prices)}))
        for kind, content in (("plain", lines), ("gzipped", gzip.compress(lines))):
            with log.open("wb") as file:
                file.writelines([content] * repeats)
            seconds, mebibytes, billed = zip(*(measure(log, config) for _ in range(3)), strict=True)
            if set(billed) != {repeats * sum(record.prompt_tokens for record in batch)}:
                raise click.ClickException("the bill is wrong")
            met.append(verdict(f"{records:,} records, {kind}", seconds, 10, " s"))
            met.append(verdict("  peak memory", mebibytes, 100, " MiB", digits=0))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
