"""With real templates, a router must place every turn by the very ids that vLLM's own renderer gave it."""

import json

import aiohttp
import pytest

from tests.support.agent_turns import draft_of
from tests.support.renderings import (
    CHAT,
    FAMILIES,
    MESSAGES,
    PATHS,
    RESPONSES,
    SESSIONS,
    key_of,
    load_recording,
    turns_of,
    write_family,
)
from tests.support.vllm import add_vllm
from warmroute.lab.stand_in import conversations
from warmroute.lab.stand_in.prompts import PromptReader
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.token_ids import pack_ids, unpack_ids
from warmroute_router.apis.forwarded import APIS
from warmroute_router.intake.forwarded import Draft
from warmroute_router.intake.prompts import Intake
from warmroute_router.intake.rendering import ServerIds

PATH_OF = {conversations.read_chat: CHAT, conversations.read_response: RESPONSES, conversations.read_message: MESSAGES}


@pytest.fixture
def placed(monkeypatch):
    """Each request's prompt, as it was placed."""
    prompts, settle = [], Draft.settle
    monkeypatch.setattr(Draft, "settle", lambda draft: prompts.append(settle(draft)) or prompts[-1])
    return prompts


def replay(recorded, monkeypatch):
    """Stand-ins then answer from the recording, and render nothing themselves."""

    def look_up(_, fields, read=None):
        path = PATH_OF[read] if read and "max_tokens" in fields else "/tokenize"
        if token_ids := recorded.get(f"{path} {key_of(fields)}"):
            return token_ids
        raise InvalidRequestError("not in the recording, or refused there")

    monkeypatch.setattr(PromptReader, "chat", look_up)
    monkeypatch.setattr(PromptReader, "plain", look_up)


@pytest.mark.parametrize("scale_out", [True, False], ids=["with /render", "with /tokenize only"])
@pytest.mark.parametrize("name", FAMILIES)
async def test_every_turn_is_placed_by_vllms_ids_and_predicted_exactly(
    cluster, tmp_path, monkeypatch, placed, name, scale_out
):
    recorded = load_recording()[name]
    replay(recorded, monkeypatch)
    cluster.model = write_family(tmp_path, FAMILIES[name])
    for server in ("a", "b"):
        await add_vllm(cluster, server, server={"scale_out": scale_out})
    router = await cluster.add_router()
    (member, *_) = router.running.router.model.fleet.members
    assert member.rendering.shares_tokenizer == (name != "SmolLM2")
    hits = []
    async with aiohttp.ClientSession(router.running.http_url) as session:
        for path in PATHS if scale_out else [CHAT]:
            for fields in (fields for number in range(SESSIONS) for fields in turns_of(path, number)):
                expected = recorded[f"{path} {key_of(fields)}"]
                async with session.post(path, json={**fields, "max_tokens": 1, "max_output_tokens": 1}) as response:
                    reply = await response.json()
                assert response.status == (200 if expected else 400)
                if expected:
                    (usage,) = reply["usage"]["prompts"]
                    assert not placed[-1].is_placed_by_messages
                    assert list(unpack_ids(placed[-1].prompt.token_ids)) == expected
                    assert usage["predicted_cached_tokens"] == usage["cached_tokens"]
                    hits.append(usage["cached_tokens"])
    assert sum(hit > 0 for hit in hits) >= 20


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5", "GLM-4.7", "Nemotron 3"])
def test_an_agents_effort_and_instructions_leave_no_need_to_ask_twice(tmp_path, name, path):
    intake = Intake(Checkpoint.open(write_family(tmp_path, FAMILIES[name])), ())
    fields = list(turns_of(path, 0))[2]
    body = json.dumps(fields).encode()
    vllms_ids = pack_ids(load_recording()[name][f"{path} {key_of(fields)}"])
    draft_of(intake, APIS[path], body).rendering.take(ServerIds(vllms_ids, is_sure=True))
    again = draft_of(intake, APIS[path], body).rendering
    assert (again.needs_asking, again.token_ids) == (False, vllms_ids)
