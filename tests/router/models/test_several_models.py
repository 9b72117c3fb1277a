"""One router in front of servers that say what they run."""

import asyncio
import json
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat import write_chat_model
from tests.support.fleets import name_of, slow_down_loading
from tests.support.models import piece_tokenizer, toy_tokenizer, write_description
from tests.support.vllm import completion_stream
from tests.support.waiting import until
from warmroute.cli.demo import MODEL as REPOSITORY
from warmroute.cli.demo import REVISION
from warmroute_host.settings import ModelEntry, Settings
from warmroute_router.models import catalog
from warmroute_workers.bridge.models import _guess_sources

RECORDED = json.loads((Path(__file__).parents[2] / "workers/bridge/recordings/models.json").read_text())
NOTES = "The ferry leaves the old harbour every hour. " * 4


def give_weights(server, variant):
    server.scored = RECORDED[variant]["/v1/completions"]["answer"]


async def test_each_model_has_its_own_servers_tokenizer_cache_and_figures(fleet, tmp_path):
    other_model, _ = write_chat_model(tmp_path / "other")
    toy_tokenizer().save(f"{other_model}/tokenizer.json")
    (tmp_path / "other/chat_template.jinja").write_text("{{ messages[0].content }} Answer:")
    chats = [await fleet.stand_in("chat", "second-name") for _ in range(2)]
    code = await fleet.stand_in("code", engine={"model": other_model})
    await fleet.start(*chats, code, settings=Settings(models={"code": ModelEntry(("claude-*", "coder"))}))
    await fleet.until_serving(chat=chats, code=[code])

    uses = {}
    for name in ("chat", "code", "second-name", "claude-opus-9"):
        status, reply = await fleet.chat(name, NOTES)
        assert status == 200, reply
        (uses[name],) = reply["usage"]["prompts"]
        assert uses[name]["cached_tokens"] == uses[name]["predicted_cached_tokens"]
    assert [use["cached_tokens"] > 100 for use in uses.values()] == [False, False, True, True]
    assert uses["chat"]["worker"] == uses["second-name"]["worker"] != name_of(code)
    assert uses["code"]["worker"] == uses["claude-opus-9"]["worker"] == name_of(code)
    assert uses["chat"]["prompt_tokens"] != uses["code"]["prompt_tokens"]

    assert [record["model"] for record in (await fleet.get("/requests"))["requests"]][:2] == ["code", "second-name"]
    assert [card["id"] for card in (await fleet.get("/v1/models"))["data"]] == ["chat", "second-name", "code", "coder"]
    assert (await fleet.get("/v1/models/claude-x"))["id"] == "claude-x"
    rows = [(row["name"], row["workers"], row["totals"]["prompts"]) for row in (await fleet.get("/status"))["by_model"]]
    assert rows == [("chat", 2, 2), ("code", 1, 2)]
    status, reply = await fleet.chat("chta")
    assert status == 404
    assert all(repr(name) in reply["error"]["message"] for name in ("chta", "chat", "code"))


async def test_models_with_the_same_tokenizer_file_share_it_and_keep_their_own_templates(fleet, tmp_path):
    tuned_model, _ = write_chat_model(tmp_path / "tuned")
    (tmp_path / "tuned/chat_template.jinja").write_text("{{ messages[0].content }} Answer:")
    base = await fleet.stand_in("base")
    tuned = await fleet.stand_in("tuned", engine={"model": tuned_model})
    await fleet.start(base, tuned)
    await fleet.until_serving(base=[base], tuned=[tuned])

    first, second = fleet.router.catalog.models.values()
    assert first.tokenizer is second.tokenizer
    one, other = (bridge.workers[0].jobs.caller.detokenizer for bridge in fleet.supervisor.bridges.values())
    assert one is other is first.tokenizer.vocabulary.detokenizer
    uses = [(await fleet.chat(name, NOTES))[1]["usage"]["prompts"][0] for name in ("base", "tuned") * 2]
    assert [use["cached_tokens"] > 100 for use in uses] == [False, False, True, True]
    assert all(use["cached_tokens"] == use["predicted_cached_tokens"] for use in uses)
    assert uses[0]["prompt_tokens"] != uses[1]["prompt_tokens"]


async def test_a_model_whose_work_piles_up_holds_up_no_other_and_shows_its_backlog(fleet):
    stuck, well = await fleet.stand_in("stuck"), await fleet.stand_in("well")
    await fleet.start(stuck, well, max_waiting_requests=8)
    await fleet.until_serving(stuck=[stuck], well=[well])
    stuck.gate.close()
    requests = [asyncio.create_task(fleet.who_answers("stuck", f"{number} {NOTES}")) for number in range(12)]
    await until(lambda: sum(request.done() for request in requests) == 8)
    assert await fleet.who_answers("well") == name_of(well)

    async def backlogs():
        families = {each.name: each for each in text_string_to_metric_families(await fleet.get("/metrics"))}
        return {each.labels["model"]: each.value > 0 for each in families["warmroute_backlog_seconds"].samples}

    assert await backlogs() == {"stuck": True, "well": False}
    stuck.gate.open()
    assert sorted(map(str, await asyncio.gather(*requests))) == [name_of(stuck)] * 4 + ["429"] * 8
    assert await backlogs() == {"stuck": False, "well": False}


async def test_a_model_that_is_loading_or_broken_holds_up_no_other_and_no_alias_takes_its_name(fleet, monkeypatch):
    may_load = slow_down_loading(monkeypatch, "slow")
    slow, broken, well = [await fleet.stand_in(name) for name in ("slow", "broken", "well")]
    settings = Settings(models={"well": ModelEntry(("*",)), "broken": ModelEntry()})
    await fleet.start(slow, broken, well, settings=settings, bridge={"tokenizers": {"broken": "/no/such/folder"}})
    await fleet.until_serving(well=[well])
    await until(lambda: fleet.router.catalog._loading)
    assert [await fleet.who_answers(name) for name in ("slow", "broken", "any")] == [503, 503, name_of(well)]
    may_load.set()
    await fleet.supervisor.models.take_tokenizers({"broken": fleet.model})
    await fleet.until_serving(slow=[slow], broken=[broken], well=[well])


@pytest.mark.parametrize("fault", ["its folder is only on the server", "its folder has another tokenizer here"])
async def test_the_servers_tokenize_for_a_model_whose_files_cannot_be_used(fleet, tmp_path, fault):
    server = await fleet.stand_in("chat")
    if "only" in fault:
        (tmp_path / "model").rename(tmp_path / "gone")
    else:
        write_description(Path(fleet.model), tokenizer=piece_tokenizer())
    await fleet.start(server)
    await fleet.until_serving(chat=[server])
    uses = [(await fleet.chat("chat", NOTES))[1]["usage"]["prompts"][0] for _ in range(2)]
    assert [(use["cached_tokens"], use["predicted_cached_tokens"]) for use in uses] == [(0, 0), (192, 192)]
    assert await fleet.who_answers("chat") == name_of(server)
    assert "give its `tokenizer` in the --config file" in fleet.router.status().workers[0].vllm.notes[0]


@pytest.mark.parametrize(
    ("name", "root"),
    [("chat", f"/pod/hub/models--{REPOSITORY.replace('/', '--')}/snapshots/{REVISION}"), (REPOSITORY, "/pod/model")],
)
def test_the_hubs_name_is_found_for_a_folder_that_is_only_on_the_server(name, root):
    _, source = _guess_sources(name, root)
    assert (source.model, source.revision) == (REPOSITORY, REVISION if name == "chat" else None)


async def test_without_its_files_a_completion_ends_and_samples_as_the_server_would(fleet):
    server = await fleet.scripted("chat", "/only/on/the/server")
    await fleet.start(server)
    await fleet.until_serving(chat=[server])
    assert (await fleet.post("/v1/completions", model="chat", prompt=[5, 200_000], max_tokens=1, top_p=0.5))[0] == 200
    _, sent = server.requests[-1]
    assert sent["top_p"] == 0.5
    assert not {"ignore_eos", "temperature", "top_k", "repetition_penalty"} & sent.keys()


async def test_no_name_is_answered_by_another_model_while_a_server_restarts_as_one(fleet):
    steady, changing = [await fleet.scripted("chat", fleet.model) for _ in range(2)]
    runs = {steady: "float32", changing: "float32"}
    answers = set()
    for server in runs:
        give_weights(server, "float32")

        async def answer(_request, fields, server=server):
            answers.add((fields["model"], runs[server]))
            return completion_stream([7], 0)

        server.on_request = answer
    await fleet.start(steady, changing)
    await fleet.until_serving(chat=[steady, changing])

    async def ask():
        await asyncio.gather(*(fleet.who_answers(name, f"{n}") for name in ("chat", "base") for n in range(4)))

    async def restart_as(name):
        changing.is_healthy = False
        await fleet.until_serving(chat=[steady])
        changing.models["data"][0]["id"] = name
        runs[changing] = "base"
        give_weights(changing, "base")
        probes = len(changing.scoring_requests)
        changing.is_healthy = True
        while len(changing.scoring_requests) < probes + 2:
            await ask()
            if name == "base" and len(changing.scoring_requests) > probes:
                break

    await restart_as("chat")
    await fleet.until_serving(chat=[steady])
    await restart_as("base")
    await fleet.until_serving(chat=[steady], base=[changing])
    await ask()
    assert answers == {("chat", "float32"), ("base", "base")}


async def test_a_name_whose_servers_all_change_gets_the_new_models_tokenizer(fleet, tmp_path):
    old = await fleet.stand_in("chat")
    other_model = write_description(tmp_path / "other", tokenizer=piece_tokenizer())
    new = await fleet.stand_in("chat", engine={"model": other_model})
    await fleet.start(old)
    await fleet.until_serving(chat=[old])
    fleet.relist(new)
    await fleet.until_serving(chat=[new])
    _, reply = await fleet.post("/tokenize", model="chat", prompt="a ferry")
    assert reply["tokens"] == piece_tokenizer().encode("a ferry").ids


async def test_beside_a_model_that_a_server_lists_each_other_name_goes_to_its_own(fleet):
    other, listed = await fleet.scripted("other", "/other"), await fleet.scripted("chat", "/chat")
    await fleet.start(other, listed, given="chat")
    await fleet.until_serving(chat=[listed], other=[other])


async def test_a_model_that_no_server_lists_is_what_the_first_runs_until_one_does(fleet):
    first, copy, base = [await fleet.scripted(name, f"/{name}") for name in ("first", "copy", "base")]
    for server, variant in ((first, "float32"), (copy, "float16"), (base, "base")):
        give_weights(server, variant)
    await fleet.start(first, copy, base, given="chat")
    await fleet.until_serving(chat=[first, copy], base=[base])
    listed = await fleet.scripted("chat", "/chat")
    fleet.relist(first, base, listed)
    await fleet.until_serving(chat=[listed], first=[first], base=[base])


async def test_a_router_serves_our_workers_too_but_only_those_that_prove_themselves_within_its_cluster(fleet, cluster):
    await cluster.add_worker("ours", cluster="team", secret="right")
    await cluster.add_worker("outsider", cluster="team2", secret="right")
    await cluster.add_worker("stranger", cluster="team::fake", secret="wrong")
    server = await fleet.stand_in("chat")
    await fleet.start(server, cluster="team", cluster_secret="right", bridge={"cluster_secret": "right"})
    await until(lambda: {worker.name for worker in fleet.router.status().workers} == {"ours", name_of(server)})
    assert fleet.router.catalog.models.keys() == {"team", "team::chat"}
    assert await fleet.who_answers(cluster.model) == "ours"
    assert (await fleet.post("/v1/embeddings", model=cluster.model, input="a"))[0] == 400


async def test_a_model_without_servers_is_unavailable_and_later_forgotten(fleet, monkeypatch):
    leaving, staying = await fleet.stand_in("leaving"), await fleet.stand_in("staying")
    await fleet.start(leaving, staying)
    await fleet.until_serving(leaving=[leaving], staying=[staying])
    await fleet.who_answers("leaving")
    fleet.relist(staying)
    await fleet.until_serving(staying=[staying])
    assert await fleet.who_answers("leaving") == 503
    monkeypatch.setattr(catalog, "_DESERTED_SECONDS", 0)
    await until(lambda: fleet.router.catalog._keepers.keys() == {"", "staying"})
    assert await fleet.who_answers("leaving") == 404
    fleet.router.configure(Settings(models={"staying": ModelEntry(("*",))}))
    assert await fleet.who_answers("leaving") == 404
    assert fleet.router.status().totals.prompts == 1
    assert not [key for key in fleet.redis.client.keys() if b"leaving" in key]  # noqa: SIM118
