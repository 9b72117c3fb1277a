"""Runs of vLLM 0.32.0 on a CPU, played back over ZeroMQ through a bridge, Redis and a router.

Each file has a line for the server, then for each request its reply and the event batches that it caused. The
servers ran SmolLM2, a Gemma 3 with a window of 96, a Qwen3-Next with partial hits, and a Llama with an EAGLE draft.
"""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pytest

from tests.support.cluster import prompt
from tests.support.models import write_description
from tests.support.vllm import ScriptedServer, add_bridge, completion_stream
from tests.support.waiting import until
from warmroute_index.layout import DraftMode
from warmroute_router.intake import prompts as intake

RECORDINGS = sorted((Path(__file__).parent / "recordings").glob("*.jsonl"))


@dataclass
class Turn:
    request: dict
    reply: dict = field(default_factory=dict)
    payloads: list = field(default_factory=list)

    @property
    def uses_the_cache(self):
        body = self.request.get("body") or {}
        is_single = isinstance(body.get("prompt", [None])[0], int)
        return self.reply["status"] == 200 and is_single and "prompt_logprobs" not in body


class Playback:
    def __init__(self, cluster, path):
        self.cluster, self.turns = cluster, []
        self.settings, *lines = map(json.loads, path.read_text().splitlines())
        for line in lines:
            if line["kind"] == "request":
                self.turns.append(Turn(line))
            elif line["kind"] == "reply":
                self.turns[-1].reply = line
            elif line["kind"] == "events":
                self.turns[-1].payloads.append(base64.b64decode(line["frames"][-1]))
        for turn in self.turns:
            if "vllm_xargs" in (turn.request.get("body") or {}):  # Routers refuse it, as its repeats look like copies.
                turn.payloads.clear()
        self.server = ScriptedServer("\n".join(self.settings["cache_config_info"]))

    async def connect(self):
        drafts = "--speculative-config" in self.settings["args"]
        draft_mode = DraftMode.DROP if drafts else DraftMode.NONE
        self.worker = await add_bridge(self.cluster, "w", self.server, draft_mode=draft_mode)
        self.router = await self.cluster.add_router()
        await self.server.until_subscribed()

    async def until_current(self):
        worker_id = await self.worker.until_published()
        await until(
            lambda: [state.report.worker_id for state in self.router.running.router.model.fleet.links] == [worker_id]
        )

    async def predict(self, token_ids, **options):
        await self.until_current()
        explanation = await self.router.client.explain([token_ids], **options)
        return explanation.prompts[0].workers[0].predicted_cached_tokens

    async def play(self, turns, copies=lambda number: 1):
        """Returns what was predicted and what was recorded, by label."""
        predicted, recorded = {}, {}
        for turn in turns:
            label, body = turn.request["label"], turn.request.get("body")

            async def answer(*_, turn=turn):
                for payload in turn.payloads:
                    await self.server.publish(payload, copies=copies(self.server.next_number))
                return completion_stream([7], turn.reply["cached_tokens"])

            if turn.request["path"] == "/reset_prefix_cache":  # vLLM announces a reset only with its next step.
                await self.server.publish([{"type": "AllBlocksCleared"}], copies=copies(self.server.next_number))
            elif turn.uses_the_cache:
                await self.until_current()
                self.server.on_request = answer
                reply = await self.router.client.generate(
                    [body["prompt"]], max_tokens=1, cache_salt=body.get("cache_salt", "")
                )
                (usage,) = reply.usage.prompts
                predicted[label], recorded[label] = usage.predicted_cached_tokens, usage.cached_tokens
            else:
                await answer()
        return predicted, recorded


def reworded(payloads):
    """As another deployment might tell it: in one batch, with other hashes as bytes, other groups, and new things."""

    def rename(name):
        return name and hashlib.sha256(str(name).encode()).digest()

    events = [event for payload in payloads for event in msgspec.msgpack.decode(payload)[1]]
    for event in events:
        event["new_field"] = {"a": [1]}
        if "block_hashes" in event:
            event["block_hashes"] = [*map(rename, event["block_hashes"])]
            event["parent_block_hash"] = rename(event.get("parent_block_hash"))
            event["group_idx"] = 9 - event["group_idx"]
    return [[{"type": "BlockPinned"}, *events]]


@pytest.fixture(params=RECORDINGS, ids=lambda path: path.stem)
async def playback(request, cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "cache_key", lambda _tenant, salt: salt)  # The recordings have raw salts.
    cluster.model = write_description(tmp_path, vocab_size=49152)
    playback = Playback(cluster, request.param)
    await playback.server.start()
    return playback


@pytest.mark.parametrize("way", ["whole", "lossy", "reworded"])
async def test_every_recorded_hit_is_predicted(playback, way):
    for turn in playback.turns if way == "reworded" else ():
        turn.payloads = reworded(turn.payloads)
    copies = (0, 2, 0, 0, 3, 1) if way == "lossy" else (1,)
    await playback.connect()
    predicted, recorded = await playback.play(playback.turns, lambda number: copies[number % len(copies)])
    assert predicted == recorded
    assert len(recorded) >= 20
    assert playback.router.workers["w"].vllm.malformed_events == 0


async def test_a_late_start_is_replayed_and_a_restart_or_lost_history_leaves_nothing_stale(playback):
    server, turns = playback.server, playback.turns
    for payload in [payload for turn in turns[:4] for payload in turn.payloads]:
        await server.publish(payload, copies=0)
    await playback.connect()
    predicted, recorded = await playback.play(turns[4:])
    assert predicted == recorded

    last, first = (turn.request["body"]["prompt"] for turn in (turns[-1], turns[0]))
    assert await playback.predict(last) > 0
    await server.restart_publisher()
    assert await playback.predict(last) == 0

    predicted, recorded = await playback.play(turns[:2])
    assert predicted == recorded
    assert await playback.predict(first) > 0
    for _ in range(2):
        await server.publish([], copies=0)
    del server.buffer[:-1]
    assert await playback.predict(first) == 0


@pytest.mark.parametrize("playback", [path for path in RECORDINGS if "mamba" in path.stem], indirect=True)
@pytest.mark.parametrize("was_forwarded", [True, False])
async def test_a_partial_entry_two_units_into_a_block_is_placed_from_the_prompt_or_not_claimed(playback, was_forwarded):
    await playback.connect()
    (turn,) = [turn for turn in playback.turns if turn.request["label"] == "share 70 of A"]
    if was_forwarded:
        await playback.play([turn])
    else:
        for payload in turn.payloads:
            await playback.server.publish(payload)
    # Its 170 tokens leave a state after the block of 96, and another two units of 32 into the next.
    assert await playback.predict(turn.request["body"]["prompt"] + prompt(0, 50)) == (160 if was_forwarded else 96)
