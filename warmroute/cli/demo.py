"""The demo: a real model on a real local cluster, asked about two documents in turn."""

import statistics
import time
from dataclasses import dataclass
from importlib.resources import files

import click

from warmroute import AsyncClient, RequestError
from warmroute.cli import flags
from warmroute.cli.display import format_table
from warmroute.cli.lifetime import progress, run_until_signalled
from warmroute_proto.replies import PromptUsage, Usage, to_json
from warmroute_router.config import RouterConfig
from warmroute_workers.config import EngineConfig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"

_CACHE_TOKENS = 528
"""Room for one document, so that another evicts it."""

_HOST_CACHE_GIB = 0.25
_ANSWER_TOKENS = 24
_QUESTIONS = (
    ("library", "What does membership cost?"),
    ("ferry", "Where are tickets sold?"),
    ("ferry", "How long is a return ticket valid?"),
    ("library", "When are donated books accepted?"),
    ("library", "How many computers are on the ground floor?"),
    ("ferry", "Is smoking allowed?"),
)
_JOINT_QUESTIONS = (("library", "Where is food allowed?"), ("ferry", "What does the cafe sell?"))
_LATE_QUESTIONS = (("ferry", "Where are tickets sold?"), ("library", "What does membership cost?"))


@dataclass(frozen=True)
class _Answer:
    document: str
    question: str
    text: str
    first_token_seconds: float
    usage: PromptUsage


@click.command()
@flags.device_flag(numbered=False)
@flags.json_flag
def demo(device: str, as_json: bool) -> None:
    """Watch a real model answer faster from its cache.

    Starts a local cluster on free ports, asks it a few questions and stops it.
    """
    from warmroute.local.cluster import run_local_cluster
    from warmroute_host.background import in_background
    from warmroute_host.checkpoint import Checkpoint

    async def run() -> None:
        progress(f"Starting a router and two workers for {MODEL}. The first run downloads 270 MB.")
        folder = str((await in_background(lambda: Checkpoint.open(MODEL, weights=True, revision=REVISION))).folder)
        router = RouterConfig(folder, (MODEL,), redis_url="", cluster="demo", grpc_port=0, http_port=0)
        engine = EngineConfig(folder, device=device, cache_tokens=_CACHE_TOKENS, host_cache_gib=_HOST_CACHE_GIB)
        async with run_local_cluster(router, engine, 2, progress) as cluster:
            progress(f"The router listens at {cluster.router.grpc_address}")
            async with AsyncClient(cluster.router.grpc_address) as client:
                await _show(client, as_json)
            progress("\nStopping the cluster")

    try:
        run_until_signalled(run(), signal_is_success=False)
    except RequestError as error:
        raise click.ClickException(str(error)) from None


async def _show(client: AsyncClient, as_json: bool) -> None:
    say = progress if as_json else click.echo
    answers = []

    async def ask_each(questions: tuple[tuple[str, str], ...]) -> None:
        for document, question in questions:
            answers.append(await _ask(client, document, question))
            say(f"[{document}] {question}\n    {answers[-1].text}")

    say("\nEach prompt is one of two documents, followed by a question.\n")
    await ask_each(_QUESTIONS)
    prompts = [_prompt(document, question) for document, question in _JOINT_QUESTIONS]
    joint = (await client.generate(prompts, max_tokens=1)).usage
    say("\nAnother caller's prompts now fill both workers' KV caches, and push the documents out to host memory.\n")
    await client.generate(prompts, max_tokens=1, cache_salt="another caller")
    await ask_each(_LATE_QUESTIONS)
    if as_json:
        click.echo(to_json({"answers": answers, "joint_usage": joint}))
    else:
        click.echo(_summarize(answers, joint))


async def _ask(client: AsyncClient, document: str, question: str) -> _Answer:
    started, arrivals, chunks = time.perf_counter(), [], []
    async for chunk in client.stream(_prompt(document, question), max_tokens=_ANSWER_TOKENS, temperature=0, stop="."):
        arrivals.append(time.perf_counter() - started)
        chunks.append(chunk)
    text = "".join(choice.text for chunk in chunks for choice in chunk.choices)
    usage = chunks[-1].usage
    assert usage is not None
    return _Answer(document, question, text.strip(), arrivals[0], usage.prompts[0])


def _prompt(document: str, question: str) -> str:
    """In the model's chat format."""
    notes = (files(__package__) / "demo_texts" / f"{document}.txt").read_text(encoding="utf-8")
    return f"<|im_start|>system\n{notes}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def _summarize(answers: list[_Answer], joint: Usage) -> str:
    header = ("document", "worker", "prompt tokens", "predicted", "cached", "loaded", "first token")
    rows = [
        (
            answer.document,
            answer.usage.worker,
            answer.usage.prompt_tokens,
            answer.usage.predicted_cached_tokens,
            answer.usage.cached_tokens or 0,
            answer.usage.loaded_tokens or 0,
            f"{answer.first_token_seconds * 1000:,.0f} ms",
        )
        for answer in answers
    ]
    lines = ["", format_table(header, rows), ""]
    cold = [answer.first_token_seconds for answer in answers if not answer.usage.cached_tokens]
    warm = [answer.first_token_seconds for answer in answers if answer.usage.cached_tokens]
    if cold and warm:
        cold_mean, warm_mean = statistics.fmean(cold), statistics.fmean(warm)
        lines.append(
            f"With its document cached, a first token came {cold_mean / warm_mean:.1f} times as fast, "
            f"which saved {(cold_mean - warm_mean) * len(warm):.1f} s over {len(warm)} questions."
        )
    if loaded_tokens := sum(answer.usage.loaded_tokens or 0 for answer in answers):
        lines.append(f"After the eviction, {loaded_tokens} tokens were loaded back, and not computed again.")
    parts = " + ".join(f"{prompt.cached_tokens} on {prompt.worker}" for prompt in joint.prompts)
    lines.append(f"One request with both documents reported cached_tokens = {joint.cached_tokens}: {parts}.")
    return "\n".join(lines)
