"""Adds, drains and removes servers by file and by DNS while chats run. It needs a network and mounts of its own."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

import aiohttp

from tests.support.chat import write_chat_model
from tests.support.cluster import QUICK
from tests.support.commands import FREE_PORTS, Command
from tests.support.vllm import StandIn
from tests.support.waiting import until
from warmroute.lab.stand_in.server import StandInConfig
from warmroute_workers.config import EngineConfig

NAME, PORT = "vllm.llm.test", 8000
TOKENS = 30
WORD = 500
"""Random tokens would include bytes that are no text, and a reply with those cannot move."""


class Resolver:
    """dnsmasq, as the only name server."""

    def __init__(self, folder, stack):
        self._hosts = folder / "hosts"
        self._hosts.touch()
        settings = folder / "resolv.conf"
        settings.write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
        subprocess.run(["mount", "--bind", settings, "/etc/resolv.conf"], check=True)
        flags = ["--no-daemon", "--conf-file=", "--no-resolv", "--no-hosts", "--local=/test/", "--bind-interfaces"]
        flags += ["--listen-address=127.0.0.1", f"--addn-hosts={self._hosts}"]
        self.command = stack.enter_context(Command(*flags, program=("dnsmasq",)))
        self.command.wait_for("read ")

    def answer(self, *numbers):
        self._hosts.write_text("".join(f"127.0.0.{number} {NAME}\n" for number in numbers))
        self.command.process.send_signal(signal.SIGHUP)


class Run:
    def __init__(self, folder, stack):
        self.served = Counter()
        self.servers = {}
        self._stack = stack
        self._model, _ = write_chat_model(folder / "model")
        self._config = folder / "warmroute.yaml"

    async def start_server(self, number, name):
        engine = EngineConfig(self._model, simulated=True, speeds=replace(QUICK, step_seconds=0.01))
        config = StandInConfig(engine, (name,), host=f"127.0.0.{number}", port=PORT)
        self.servers[number] = await StandIn(config).start()
        self._stack.push_async_callback(self.servers[number].stop)
        self.servers[number].core.runner._next_tokens = lambda *_: [WORD]

    def list_in_file(self, *numbers, more=""):
        urls = [f"dns+http://{NAME}:{PORT}", *(f"http://127.0.0.{number}:{PORT}" for number in numbers)]
        self._config.write_text("servers:\n" + "".join(f"  - {url}\n" for url in urls) + more)

    async def start_serving(self):
        self.serve = self._stack.enter_context(Command("serve", "--config", self._config, *FREE_PORTS))
        url = (await asyncio.to_thread(self.serve.wait_for, r"OpenAI +(\S+)/v1\n"))[1]
        self._http = await self._stack.enter_async_context(aiohttp.ClientSession(url))

    async def chat_forever(self, model):
        for number in itertools.count():
            fields = {
                "model": model,
                "messages": [{"role": "user", "content": f"{id(asyncio.current_task())} {number}"}],
            }
            fields |= {"max_tokens": TOKENS, "ignore_eos": True, "stream": True}
            fields |= {"stream_options": {"include_usage": True}}
            async with self._http.post("/v1/chat/completions", json=fields) as reply:
                text = await reply.text()
            assert '"usage":{' in text, text[-1000:] + self.serve.stderr
            usage = json.loads(text.split("data: ")[-2])["usage"]
            assert usage["completion_tokens"] == TOKENS, text
            self.served[model, usage["prompts"][0]["worker"]] += 1

    async def read(self, path):
        async with self._http.get(path) as reply:
            return await reply.text()

    async def until_exactly(self, *numbers):
        """These are the workers, and each of them then serves a chat."""
        names = {f"127.0.0.{number}:{PORT}" for number in numbers}

        async def are_the_workers():
            await asyncio.sleep(0.05)
            return {worker["name"] for worker in json.loads(await self.read("/status"))["workers"]} == names

        await until(are_the_workers)
        before = self.served.copy()
        await until(lambda: {worker for _, worker in self.served - before} >= names)

    async def stop_once_drained(self, number):
        await until(lambda: f"127.0.0.{number}:{PORT} has left the list" in self.serve.stderr)
        await until(lambda: self.servers[number].is_idle)
        await self.servers[number].stop()


async def change_the_fleet(run, resolver):
    await run.until_exactly(2, 5)
    resolver.answer(2, 3, 4)
    run.list_in_file(5, 6)
    await run.until_exactly(2, 3, 4, 5, 6)

    resolver.answer(3, 4)
    run.list_in_file(6)
    run.serve.process.send_signal(signal.SIGHUP)
    await run.until_exactly(3, 4, 6)
    await asyncio.gather(run.stop_once_drained(2), run.stop_once_drained(5))

    run.list_in_file(more="  - {url: 'http://127.0.0.5:8000', port: 1}\n")
    await until(lambda: "line 3: servers[1]: there is no field 'port'" in run.serve.stderr)
    resolver.answer()
    await until(lambda: "DNS gives no address" in run.serve.stderr)
    await run.until_exactly(3, 4, 6)
    resolver.command.process.terminate()
    await until(lambda: run.serve.stderr.count("DNS gives no address") == 2)
    await run.until_exactly(3, 4, 6)
    assert "warmroute_failovers_total 0.0" in await run.read("/metrics")

    await run.servers[4].stop()
    await until(lambda: f"127.0.0.4:{PORT} has left the list" in run.serve.stderr)
    await run.until_exactly(3, 6)


async def main(folder):
    async with AsyncExitStack() as stack:
        resolver = Resolver(folder, stack)
        resolver.answer(2)
        run = Run(folder, stack)
        for number in range(2, 7):
            await run.start_server(number, "by-dns" if number < 5 else "by-file")
        run.list_in_file(5)
        await run.start_serving()
        async with asyncio.TaskGroup() as tasks:
            chats = [tasks.create_task(run.chat_forever(model)) for model in ("by-dns", "by-file") * 6]
            await change_the_fleet(run, resolver)
            for chat in chats:
                chat.cancel()
        assert all((model == "by-dns") == (worker < "127.0.0.5") for model, worker in run.served)
        print(f"{run.served.total()} chats, and none failed")


if __name__ == "__main__":
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    asyncio.run(main(Path(sys.argv[1])))
