import asyncio
import pickle
import subprocess
import sys

import grpc
import numpy as np
import pytest

import warmroute
from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY
from tests.support.ports import free_port
from warmroute import Client, RequestError


def test_the_exports_are_these():
    assert warmroute.__all__ == ["AsyncClient", "Client", "RequestError", "block_hashes", "cache_hit_tokens"]


@pytest.mark.parametrize(
    "statement",
    [
        "from warmroute import Client",
        "from warmroute.cli import main; import warmroute.local.cluster",
        "from warmroute_router.server import *; from warmroute_router.models.served_model import *; "
        "ServedModel(RouterConfig('', ('m',), '', ''), Checkpoint.open(model), Surroundings(*[None] * 5), None)",
        "from warmroute_workers.worker import *; load_engine(EngineConfig(model, simulated=True))",
        "from warmroute.local.bridges import *; from warmroute_host.checkpoint import Checkpoint;"
        "Checkpoint.describe(model, None, None).load_tokenizer()",
    ],
    ids=["client", "serve", "router", "simulated worker", "bridge"],
)
def test_only_the_torch_engine_and_the_pool_load_heavy_libraries(statement, toy_model):
    program = (
        f"import sys; model = sys.argv[1]; {statement}; print({{'torch', 'ray', 'transformers'}} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, toy_model], text=True) == "set()\n"


def test_a_router_renders_chats_without_torch(tmp_path):
    program = (
        "import sys; from warmroute_router.intake.prompts import *; from warmroute_router.request import Message\n"
        "chat = Chat([Message('user')], [{'function': {'name': 'f'}}], 'required')\n"
        "Intake(Checkpoint.open(sys.argv[1]), ()).prepare(Request([chat]), [])\n"
        "print({'torch', 'ray'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program, write_chat_model(tmp_path)[0]], text=True) == "set()\n"
    )


async def test_the_blocking_client_does_what_the_async_one_does(cluster):
    expected = await (await cluster.start(1)).generate("hello", max_tokens=30, **GREEDY)

    def use():
        with Client(cluster.routers[0].running.grpc_address) as client:
            assert client.generate("hello", max_tokens=30, seed=None, **GREEDY) == expected
            *pieces, last = client.stream("hello", max_tokens=30, **GREEDY)
            assert "".join(piece.choices[0].text for piece in pieces) == expected.choices[0].text
            assert last.usage == expected.usage
            assert client.explain("hello").prompts[0].worker == client.status(timeout=float("inf")).workers[0].name
            for _ in client.stream("hello", max_tokens=10**6, **GREEDY):
                break
            asyncio.run_coroutine_threadsafe(cluster.until_idle(), loop).result()

    loop = asyncio.get_running_loop()
    await asyncio.to_thread(use)
    assert cluster.workers["worker-0"].gate.steps < 20_000


async def test_prompts_may_be_text_ids_or_lists_of_either(cluster):
    client = await cluster.start(1)
    shapes = [("abc", [3]), ([5, 6], [2]), (np.array([5, 6]), [2]), (("a", (5, 6), range(3)), [1, 2, 3])]
    for prompts, lengths in [*shapes, (np.ones((2, 4), int), [4, 4]), (list(np.arange(3)), [3])]:
        assert [p.prompt_tokens for p in (await client.generate(prompts, max_tokens=1)).usage.prompts] == lengths


@pytest.mark.parametrize(
    ("prompts", "options", "field"),
    [
        (["ok", [2**70]], {}, r"prompts\[1\].token_ids"),
        ([1.5], {}, r"prompts\[0\].token_ids"),
        ("\ud800", {}, r"prompts\[0\].text"),
        (None, {}, "prompts"),
        ("ok", {"max_tokens": 2**40}, "sampling.max_tokens"),
        ("ok", {"temperature": "hot"}, "sampling.temperature"),
        ("ok", {"cache_salt": 5}, "cache_salt"),
    ],
)
def test_a_value_that_cannot_be_sent_is_named(prompts, options, field):
    with (
        Client(f"127.0.0.1:{free_port()}") as client,
        pytest.raises(RequestError, match=f"INVALID_ARGUMENT: {field}: "),
    ):
        client.generate(prompts, **options)


def test_errors_without_a_router():
    with Client(f"127.0.0.1:{free_port()}") as client:
        with pytest.raises(TypeError, match="unknown option 'max_new_tokens'"):
            client.generate("ok", max_new_tokens=3)
        with pytest.raises(grpc.RpcError) as caught:
            client.status()
    assert pickle.loads(pickle.dumps(caught.value)).code() is grpc.StatusCode.UNAVAILABLE
