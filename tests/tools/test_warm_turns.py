"""On every published template, a warm turn must get the ids of a full rendering by transformers and the tokenizer."""

import json
import random
from contextlib import suppress
from copy import copy
from pathlib import Path

import pytest

from tests.support.agent_turns import Conversation, forwarded
from tests.support.chat import published_template, write_chat_model
from warmroute_host.checkpoint import Checkpoint
from warmroute_proto.errors import InvalidRequestError
from warmroute_proto.link.outline import outline_of
from warmroute_router.apis.bodies import chat_of
from warmroute_router.apis.forwarded import CHAT, MESSAGES, RESPONSES
from warmroute_router.intake.prompts import Intake
from warmroute_router.text import piece_cache

FOLDER = Path(__file__).parents[2] / ".tools" / "trl" / "trl" / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training")) or ["qwen3"]


@pytest.mark.parametrize("name", NAMES)
def test_a_warm_turn_gets_the_ids_and_the_outline_of_a_full_reading(name, tmp_path, monkeypatch):
    monkeypatch.setattr(piece_cache, "PIECE_CHARACTERS", 24)
    write_chat_model(tmp_path, markers="special", max_position_embeddings=2**20)
    (tmp_path / "chat_template.jinja").write_text(published_template(name))
    intake = Intake(Checkpoint.open(str(tmp_path)), ())
    plain = copy(intake)
    plain._template = copy(intake._template)
    plain._template._renderer = copy(intake._template._renderer)
    plain._template._renderer._compile = None
    conversation = Conversation(random.Random(name))
    for _ in range(12):
        conversation.take_turn()
        # All three bodies stand for one chat, which is read here as for our own workers.
        chat, expected = chat_of(json.loads(conversation.body(CHAT))), b""
        with suppress(InvalidRequestError):
            expected = plain.pack(0, chat, None, add_special_tokens=False, fits=False)
        for api in (CHAT, RESPONSES, MESSAGES):
            body = conversation.body(api)
            prompt = forwarded(intake, api, body)
            assert prompt.forward.rendered_ids(prompt.token_ids) == expected, api.name
            assert (prompt.forward.outline or prompt.token_ids) == outline_of(json.loads(body), 2**20)
