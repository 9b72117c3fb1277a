"""Hit rate and time to first token on hybrid models, live, with two workers and generated checkpoints.

Users hold conversations side by side. Each starts by quoting one of a few documents up to a random place. In a
later turn the user either goes on, or rewrites the end of an earlier message. Each cluster runs the same
conversations under both ways of routing, which take turns and share no cache entry.
"""

import asyncio
import operator
import random
import statistics
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click
import transformers

from tests.support.models import TOY_VOCAB_SIZE, write_hybrid
from warmroute import AsyncClient
from warmroute.cli.display import format_table
from warmroute.local.cluster import run_local_cluster
from warmroute_index.store import Answer, IndexStore, Query
from warmroute_proto.replies import PromptUsage
from warmroute_router.config import RouterConfig
from warmroute_workers.config import EngineConfig

WORKERS, USERS, CONVERSATIONS_PER_USER, TURNS, REWRITE_SHARE = 2, 4, 2, 4, 0.25
DOCUMENTS, QUOTED_TOKENS, MESSAGE_TOKENS, ANSWER_TOKENS = 2, (600, 2400), (40, 200), 16
SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 8192}
CLUSTERS = {
    "Gemma 3, blocks of 16": ("gemma3_text", {"sliding_window": 256}, 16, None),
    "Qwen3-Next, blocks of 512": ("qwen3_next", {}, 512, None),
    "Qwen3-Next, blocks of 512, hash unit 32": ("qwen3_next", {}, 512, 32),
}


class Turn(NamedTuple):
    first_token_seconds: float
    usage: PromptUsage


def by_full_attention_alone() -> AbstractContextManager[object]:
    """Makes the router take every full-attention match for a hit, as routers that know no other group do."""
    lookup = IndexStore.lookup

    async def credulous_lookup(store: IndexStore, queries: list[Query], seconds: float) -> list[Answer]:
        answers = await lookup(store, queries, seconds)
        return [Answer(answer.matched_units, answer.matched_units) for answer in answers]

    return patch.object(IndexStore, "lookup", credulous_lookup)


ROUTINGS = {"all groups": nullcontext, "full attention alone": by_full_attention_alone}


def random_text(rng: random.Random, tokens: int) -> list[int]:
    return rng.choices(range(2, TOY_VOCAB_SIZE), k=tokens)


async def converse(client: AsyncClient, rng: random.Random, documents: list[list[int]], salt: str) -> list[Turn]:
    turns = []
    for _ in range(CONVERSATIONS_PER_USER):
        history, message_ends = rng.choice(documents)[: rng.randint(*QUOTED_TOKENS)], []
        for _ in range(TURNS):
            if message_ends and rng.random() < REWRITE_SHARE:
                kept = rng.randrange(len(message_ends))
                history, message_ends = history[: message_ends[kept] - MESSAGE_TOKENS[0] // 2], message_ends[:kept]
            history = history + random_text(rng, rng.randint(*MESSAGE_TOKENS))
            message_ends.append(len(history))
            started = time.perf_counter()
            stream = client.stream(history, max_tokens=ANSWER_TOKENS, temperature=0, ignore_eos=True, cache_salt=salt)
            chunks = [(time.perf_counter() - started, chunk) async for chunk in stream]
            history = history + [token for _, chunk in chunks for part in chunk.choices for token in part.token_ids]
            turns.append(Turn(chunks[0][0], chunks[-1][1].usage.prompts[0]))
    return turns


async def measure(engine: EngineConfig, rounds: int) -> dict[str, list[Turn]]:
    router = RouterConfig(engine.model, ("hybrid",), redis_url="", cluster="bench", grpc_port=0, http_port=0)
    results: dict[str, list[Turn]] = {routing: [] for routing in ROUTINGS}
    async with (
        run_local_cluster(router, engine, WORKERS) as cluster,
        AsyncClient(cluster.router.grpc_address) as client,
    ):
        # A worker's first long prompts pay for one-off set-up, and teach the router its speeds.
        warm_up = [random_text(random.Random(f"warm-up {at}"), QUOTED_TOKENS[1]) for at in range(WORKERS)]
        await client.generate(warm_up, max_tokens=ANSWER_TOKENS, ignore_eos=True)
        for seed in range(rounds):
            documents = [random_text(random.Random(f"{seed} {at}"), QUOTED_TOKENS[1]) for at in range(DOCUMENTS)]
            for routing, in_effect in list(ROUTINGS.items())[:: -1 if seed % 2 else 1]:
                users = [random.Random(seed * USERS + user) for user in range(USERS)]
                with in_effect():
                    for turns in await asyncio.gather(*(converse(client, user, documents, routing) for user in users)):
                        results[routing] += turns
    return results


def summarize(turns: list[Turn]) -> tuple[str, ...]:
    prompt_tokens = sum(turn.usage.prompt_tokens for turn in turns)
    cached = [turn.usage.cached_tokens or 0 for turn in turns]
    predicted = [turn.usage.predicted_cached_tokens for turn in turns]
    return (
        f"{sum(cached) / prompt_tokens:.1%}",
        f"{sum(predicted) / prompt_tokens:.1%}",
        f"{sum(map(operator.gt, predicted, cached))} of {len(turns)}",
        f"{statistics.fmean(turn.first_token_seconds for turn in turns) * 1000:.0f} ms",
    )


@click.command(help=__doc__)
@click.option("--rounds", default=4, show_default=True, help="Each has its own seed.")
def main(rounds: int) -> None:
    transformers.logging.disable_progress_bar()
    rows = []
    for name, (kind, settings, block_tokens, unit_tokens) in CLUSTERS.items():
        click.echo(f"Running {name}", err=True)
        with tempfile.TemporaryDirectory() as folder:
            model = write_hybrid(Path(folder), kind, **SIZES, **settings)
            engine = EngineConfig(model, block_tokens=block_tokens, hash_unit_tokens=unit_tokens, cache_tokens=262_144)
            rows += [
                (name, routing, *summarize(turns)) for routing, turns in asyncio.run(measure(engine, rounds)).items()
            ]
    print(format_table(("model", "routing by", "hit rate", "predicted", "overpromised", "mean first token"), rows))


if __name__ == "__main__":
    main()
