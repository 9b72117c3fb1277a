"""Two real vLLM servers and what stands in front of them, started as docs/agents.md says."""

import json
import os
import re
import signal
import urllib.request
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.real_agents.balancer import balance
from tests.real_agents.recipes import URL, flags_of, recipe_of
from tests.real_vllm.scripted import scripted_server
from tests.real_vllm.servers import KEY, run_servers
from tests.support.commands import FREE_PORTS, WARMROUTE, Command
from tests.support.observing import parse_samples
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess
from tests.support.waiting import block_until

_SECRETS = {"WARMROUTE_VLLM_API_KEY": KEY, "WARMROUTE_CLUSTER_SECRET": "secret-of-the-cluster"}


class Servers(ExitStack):
    """A start takes a minute, so the tests share them, and only one that was killed is replaced."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self._urls = []

    def two_urls(self):
        missing = [_stalling_server() for _ in range(2 - len(self._urls))]
        self._urls += self.enter_context(run_servers(self.model, missing))
        return list(self._urls)

    def stall_at(self, text):
        """The first server to say this says no more."""
        Path(self.model, "stalled").unlink(missing_ok=True)
        Path(self.model, "stall_at").write_text(text)

    def has_stalled(self):
        return Path(self.model, "stalled").exists()

    def kill_stalled(self):
        process = psutil.Process(int(Path(self.model, "stalled").read_text()))
        ports = {each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
        self._urls = [url for url in self._urls if urlsplit(url).port not in ports]
        os.killpg(process.pid, signal.SIGKILL)


def _stalling_server():
    flags = flags_of("vllm serve", without="--port")
    server = scripted_server(*(re.sub(r"(?<=tcp://\*:)\d+", lambda _: str(free_port()), flag) for flag in flags))
    flags = ["stalling_answers:StallingAnswers" if "ScriptedAnswers" in str(flag) else flag for flag in server.flags]
    path = os.pathsep.join([server.env["PYTHONPATH"], str(Path(__file__).with_name("plugin"))])
    return replace(server, flags=tuple(flags), env={**server.env, "PYTHONPATH": path})


@contextmanager
def pasted_serve(model, server_urls, log):
    """The page's own line, with this model and these servers in place of its own."""
    line = re.sub(r"(?<=serve )\S+", model, recipe_of("warmroute serve"))
    urls = iter(server_urls)
    line = re.sub(r"http://\S+", lambda _: next(urls), line)
    path = os.pathsep.join([str(Path(WARMROUTE).parent), os.environ["PATH"]])
    env = {**_SECRETS, "PATH": path, "WARMROUTE_USAGE_LOG": str(log)}
    with Command("-c", f"exec {line}", program=("sh",), env=env) as serve:
        serve.wait_for(URL)
        yield


@dataclass(frozen=True)
class Front:
    logs: list
    exchanges: list

    def records(self, route):
        """One for each request that has passed the balancer."""
        asked = sum(urlsplit(exchange.path).path == route for exchange in self.exchanges)
        return wait_for_records(self.logs, route, asked)


@contextmanager
def two_routers(model, server_urls, folder, *router_flags):
    """Separate processes on one Redis, with one more for the mirrors, behind a balancer at the agents' URL."""
    logs = [folder / f"usage-{number}.jsonl" for number in range(2)]
    server_flags = [word for url in server_urls for word in ("--server", url)]
    with ExitStack() as stack:
        redis = stack.enter_context(RedisProcess())
        shared = (model, *flags_of("warmroute serve", without="--server"), "--redis", redis.url)
        stack.enter_context(Command("worker", *shared, *server_flags, env=_SECRETS))
        own = (*shared, *router_flags, *FREE_PORTS)
        routers = [stack.enter_context(Command("router", *own, "--usage-log", log, env=_SECRETS)) for log in logs]
        stack.callback(lambda: print(*(router.stderr for router in routers)))
        urls = [router.wait_for(r"http://127\.0\.0\.1:\d+")[0] for router in routers]
        block_until(lambda: all(_workers_of(url) == len(server_urls) for url in urls), seconds=150, pause_seconds=0.2)
        yield Front(logs, stack.enter_context(balance(URL, urls)))


def _workers_of(url):
    with urllib.request.urlopen(f"{url}/metrics", timeout=30) as response:
        return parse_samples(response.read().decode())["workers"]


def wait_for_records(logs, route, count):
    """Those of all the usage logs, in order of time, once there are that many. `router` is the number of the log."""

    def read():
        lines = [(number, line) for number, log in enumerate(logs) for line in log.read_text().splitlines()]
        records = [{**json.loads(line), "router": number} for number, line in lines]
        return [record for record in records if record["route"] == route]

    block_until(lambda: len(read()) >= count)
    return sorted(read(), key=lambda record: record["time"])
