"""What asking a server for token ids adds to a warm agent turn's first token. Live, in front of one real vLLM server.

Two conversations take turns. The router knows the ids of one. The other has a field that is new in each request, which
makes the router ask every time. The model has one small layer, but vLLM's front end, which does the work in question,
is the real one. Everything listens on loopback, and the variable VLLM names vLLM's program.
"""

import asyncio
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import click
import msgspec
from costs.apis import AGENT_APIS, Api
from costs.callers import Caller
from costs.conversations import Conversation, Turn, write_agent
from costs.replies import Stream, check
from costs.rows.turns import REPLY_TOKENS, check_warm_turns
from costs.texts import Texts
from rig import NAME
from tokenizers import Tokenizer

from tests.real_vllm.scripted import END, scripted_server, write_tiny_model
from tests.real_vllm.servers import run_servers, serve_command
from tests.support.chat import published_template

_STEP_TOKENS = 200
"""Few, so that the prefill, which is slow on a CPU, hides little."""
_FLAGS = (
    "--served-model-name",
    NAME,
    "--enable-scale-out",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
)


class Talk:
    def __init__(self, api: Api, conversation: Conversation, caller: Caller, *, is_asked: bool) -> None:
        self.streams: list[Stream] = []
        self.conversation = conversation
        self._api = api
        self._caller = caller
        self._is_asked = is_asked

    @property
    def first_token_ms(self) -> list[float]:
        return [1000 * (stream.token_moments[0] - stream.sent_at) for stream in self.streams]

    async def send(self, turn: Turn) -> Stream:
        fields = msgspec.json.decode(self._api.take_turn(turn, REPLY_TOKENS))
        unknown = {"sent_at": time.time()} if self._is_asked else {}
        return await self._caller.stream(Stream(self._api), msgspec.json.encode(fields | unknown))


async def count_questions(server_url: str, api: Api) -> int:
    """By vLLM's own metrics."""
    path = api.target.partition("?")[0]
    async with aiohttp.request("GET", f"{server_url}/metrics") as response:
        counts = re.findall(rf'^http_requests_total{{handler="{path}/render".*}} (\S+)', await response.text(), re.M)
    return round(sum(map(float, counts)))


async def measure(api: Api, texts: Texts, url: str, server_url: str, rounds: int) -> None:
    caller = Caller(url)
    agent = write_agent(texts)
    known, asked = talks = [
        Talk(api, Conversation(agent, texts, _STEP_TOKENS), caller, is_asked=is_asked) for is_asked in (False, True)
    ]
    try:
        for talk in talks:
            for turn in (talk.conversation.opening(), *talk.conversation.next_run()[:2]):
                await talk.send(turn)
        questions_before = await count_questions(server_url, api)
        for _ in range(rounds):
            for turns in zip(*(talk.conversation.next_run() for talk in talks), strict=True):
                for talk, turn in zip(talks, turns, strict=True):
                    talk.streams.append(await talk.send(turn))
        questions = await count_questions(server_url, api) - questions_before
        totals = (await caller.get("/status"))["totals"]
    finally:
        await caller.close()

    print(f"{api.name}:")
    check_warm_turns("both", [stream.counts for talk in talks for stream in talk.streams])
    check(totals["mispredictions"] == totals["placed_by_messages"] == 0, f"not every prediction was exact: {totals}")
    unforced = questions - len(asked.streams)
    check(0 <= unforced <= len(known.streams) // 5, f"{questions} questions, for {len(asked.streams)} turns of each")
    added = [slow - quick for slow, quick in zip(asked.first_token_ms, known.first_token_ms, strict=True)]
    low, middle, high = statistics.quantiles(added, n=4)
    print(
        f"  first token with known ids: {statistics.median(known.first_token_ms):.0f} ms ({unforced} turns were asked)"
    )
    print(f"  first token with a question: {statistics.median(asked.first_token_ms):.0f} ms")
    print(f"  asking adds {middle:.0f} ms in the median, and {low:.0f} to {high:.0f} ms for half of the turns")


@contextmanager
def cluster(template: str) -> Iterator[tuple[Texts, str, str]]:
    """Yields texts for its model, the router's URL, and the server's."""
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(folder, published_template(template), {"<|im_start|>assistant": f"All done now.{END}"})
        with run_servers(model, [scripted_server(*_FLAGS)]) as urls, serve_command(model, urls) as serve:
            url = serve.wait_for(r"OpenAI +(\S+)/v1\n")[1]
            yield Texts(Tokenizer.from_file(f"{model}/tokenizer.json")), url, urls[0]


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rounds", default=3, type=click.IntRange(min=1), help="Each is nine turns of both conversations.")
@click.option("--template", default="qwen3_coder", help="One of Qwen's published chat templates in the trl package.")
def main(rounds: int, template: str) -> None:
    with cluster(template) as (texts, url, server_url):
        for api in AGENT_APIS:
            asyncio.run(measure(api, texts, url, server_url, rounds))


if __name__ == "__main__":
    main()
