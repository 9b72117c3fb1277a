"""Our engine and an outside server as the workers of one model."""

import asyncio
import shutil
from dataclasses import replace

import safetensors.torch

from tests.support.chat import write_chat_model
from tests.support.fleets import name_of
from tests.support.models import write_checkpoint
from tests.support.waiting import until
from warmroute_host.checkpoint import Checkpoint
from warmroute_index.members import ModelSource, new_worker_id


async def test_both_kinds_share_chats_and_keep_their_hits_and_other_weights_stay_out(fleet, cluster, tmp_path, caplog):
    write_checkpoint(tmp_path / "real")
    fleet.model, _ = write_chat_model(tmp_path / "real")
    server = await fleet.stand_in("chat", engine={"simulated": False})
    await fleet.start(server, given="chat")
    tuned = shutil.copytree(fleet.model, tmp_path / "tuned")
    weights = safetensors.torch.load_file(tuned / "model.safetensors")
    safetensors.torch.save_file({name: 1.5 * each for name, each in weights.items()}, tuned / "model.safetensors")
    await fleet.until_serving(chat=[server])
    stranger = await cluster.add_worker("tuned", cluster="chat", model=str(tuned), simulated=False)
    await until(lambda: "not using worker 'tuned'" in caplog.text)
    await stranger.stop()
    ours = await cluster.add_worker("ours", cluster="chat", model=fleet.model, simulated=False)
    await until(lambda: len(fleet.router.workers) == 2)

    async def turn(number, **fields):
        status, reply = await fleet.chat("chat", f"{number}: the ferry leaves every hour. " * 4, **fields)
        assert status == 200, reply
        return reply["usage"]["prompts"][0]

    cold = await asyncio.gather(*map(turn, range(8)))
    warm = [await turn(number) for number in range(8)]
    assert {use["worker"] for use in cold} == {"ours", name_of(server)}
    assert [use["worker"] for use in warm] == [use["worker"] for use in cold]
    assert all(use["cached_tokens"] == use["predicted_cached_tokens"] > 100 for use in warm)
    warm_on_ours = [use["worker"] for use in cold].index(ours.member.name)
    assert (await turn(warm_on_ours, min_p=0.1))["worker"] == name_of(server)


async def test_a_server_joins_beside_the_bridge_of_an_earlier_release(fleet):
    server = await fleet.stand_in("chat")
    await fleet.start(server, given="chat")
    (ours,) = fleet.supervisor.members
    digest = f"vllm-{Checkpoint.open(fleet.model).config_digest()}"
    earlier = replace(ours, name="earlier", model_digest=digest, config_digest="", source=ModelSource())
    assert ours.may_run_model_of(earlier)
    await fleet.router.model.fleet._store.join(new_worker_id(), earlier)
