"""Each image's COPY and pip steps, in a new Python environment that sees nothing of this one."""

import os
import shutil
import subprocess
import venv
from contextlib import ExitStack

import pytest

from tests.support.chat import write_chat_model
from tests.support.cluster import prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.deploy_files import ROOT, image_steps, output_of
from tests.support.models import write_checkpoint
from tests.support.waiting import block_until
from warmroute import Client


def install(target, folder):
    venv.create(folder / "environment", symlinks=True, with_pip=True)
    programs, source = folder / "environment" / "bin", folder / "src"
    source.mkdir()
    env = os.environ | {"PATH": f"{programs}{os.pathsep}{os.defpath}"}
    for instruction, rest in image_steps(target):
        if instruction == "COPY":
            *names, destination = rest.split()
            for name in names:
                copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
                copy(ROOT / name, source / destination)
        elif instruction == "RUN" and rest.startswith("pip "):  # The others would change this machine.
            output_of("sh", "-c", rest, env=env, cwd=source)
    shutil.rmtree(source)
    return programs


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("target", ["router", "worker"])
def test_what_an_image_installs_serves_a_hit(target, tmp_path, redis_server, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    programs, model = install(target, tmp_path), tmp_path / "model"

    def can_import(module):
        return subprocess.run([programs / "python", "-c", f"import {module}"], cwd=tmp_path).returncode == 0

    assert can_import("warmroute_workers.bridge.bridge")
    assert can_import("torch") == can_import("ray") == (target == "worker")
    write_checkpoint(model)
    write_chat_model(model)
    with ExitStack() as stack:

        def start(role, *flags):
            command = Command(role, model, "--redis", redis_server.url, *flags, program=[programs / "warmroute"])
            return stack.enter_context(command)

        engine = "--simulated" if target == "router" else "--device=cpu"
        router, worker = start("router", *FREE_PORTS), start("worker", engine, "--kv-cache-tokens=1024")
        worker.wait_for("Serving cluster")
        client = stack.enter_context(Client(router.grpc_address()))
        block_until(lambda: client.status().workers)
        cold, warm = (client.generate(prompt(1, 40), max_tokens=1).usage.prompts[0] for _ in range(2))
        assert (cold.cached_tokens, warm.cached_tokens, warm.predicted_cached_tokens) == (0, 32, 32)
        assert (
            client.generate({"messages": [{"role": "user", "content": "hello"}]}, max_tokens=1).usage.prompt_tokens > 5
        )
