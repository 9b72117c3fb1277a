"""A fleet keeps serving, and each name keeps its model, while settings change and processes start again."""

import asyncio
import shutil

from tests.router.models.test_several_models import give_weights
from tests.support.fleets import Fleet, name_of, slow_down_loading
from tests.support.models import piece_tokenizer, write_description
from tests.support.waiting import until
from warmroute_router.models import catalog
from warmroute_servers.backend import Server


def is_watched(fleet):
    workers = fleet.router.status().workers
    return workers and all(worker.vllm.cache_known_from == "events" for worker in workers)


async def test_a_changed_entry_or_tokenizer_fails_no_request_and_a_bad_tokenizer_changes_nothing(
    fleet, tmp_path, caplog
):
    server = await fleet.stand_in("chat")
    await fleet.start(server)
    await fleet.until_serving(chat=[server])
    server.gate.close()
    held = asyncio.create_task(fleet.who_answers("chat"))
    await until(lambda: server.gate.is_blocking)
    fleet.source.relist((Server(server.url, p2p_port=7777),))
    await until(lambda: not is_watched(fleet))
    assert fleet.router.workers
    server.gate.open()
    assert await held == name_of(server)
    await until(lambda: is_watched(fleet))

    await fleet.supervisor.models.take_tokenizers({"chat": "/no/such/folder"})
    assert fleet.supervisor.models.tokenizers == {}
    assert "models.chat.tokenizer: tokenizer folder '/no/such/folder' does not exist" in caplog.text
    before = fleet.router.model
    await fleet.supervisor.models.take_tokenizers(
        {"chat": write_description(tmp_path / "t", tokenizer=piece_tokenizer())}
    )
    while fleet.router.model is before or not is_watched(fleet):
        assert await fleet.who_answers("chat") == name_of(server)


async def test_a_mirror_that_starts_again_keeps_the_model_and_its_files_and_drops_what_has_left(fleet, tmp_path):
    other_files = shutil.copytree(fleet.model, tmp_path / "other")
    first, stranger = await fleet.scripted("chat", fleet.model), await fleet.scripted("chat", str(other_files))
    leaving = await fleet.scripted("leaving")
    give_weights(first, "float32")
    give_weights(stranger, "base")
    await fleet.start(first, leaving)
    await fleet.until_serving(chat=[first], leaving=[leaving])

    first.models_status = 503
    probes = len(stranger.scoring_requests)
    starting = asyncio.create_task(fleet.start_mirrors(stranger, first, waits_for_servers=True))
    await until(lambda: len(stranger.scoring_requests) > probes)
    first.models_status = 200
    await starting
    await until(lambda: [member.source.model for member in fleet.supervisor.members] == [fleet.model])
    assert [member.name for member in fleet.supervisor.members] == [name_of(first)]
    await fleet.until_serving(chat=[first])


async def test_another_model_does_not_stand_in_for_one_whose_server_has_yet_to_answer(fleet, tmp_path):
    late, other = await fleet.scripted("chat"), await fleet.scripted("base", str(tmp_path))
    late.models_status = 503
    await fleet.start(late, other, given="chat")
    await fleet.until_serving(base=[other])
    assert await fleet.who_answers("chat") == 503
    late.models_status = 200
    await fleet.until_serving(chat=[late], base=[other])


async def test_an_outage_gives_no_name_to_another_model_that_has_it_too(fleet):
    own, other = await fleet.stand_in("chat"), await fleet.stand_in("next", "chat")
    await fleet.start(own, other)
    await fleet.until_serving(chat=[own], next=[other])
    await own.stop()
    await fleet.until_serving(next=[other])
    assert await fleet.who_answers("chat") == 503
    fleet.relist(other)
    await until(lambda: fleet.router.pick("chat").name == "next")


async def test_a_new_router_serves_what_it_can_but_is_ready_only_with_all_models(fleet, monkeypatch):
    slow, quick = await fleet.stand_in("slow"), await fleet.stand_in("quick")
    await fleet.start(slow, quick)
    await fleet.until_serving(slow=[slow], quick=[quick])
    may_load = slow_down_loading(monkeypatch, "slow")
    monkeypatch.setattr(catalog, "_START_SECONDS", 0)
    new = Fleet(fleet.redis, fleet.model, fleet.stack)
    await new.start_router()
    await new.until_serving(quick=[quick])
    assert await new.who_answers("quick") == name_of(quick)
    assert "still loading" in (await new.get("/ready"))["error"]["message"]
    may_load.set()
    await until(lambda: new.router.is_ready)
