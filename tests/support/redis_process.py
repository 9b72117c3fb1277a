import asyncio
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.ports import free_port
from tests.support.waiting import block_until
from warmroute.local.redis_server import find_redis_server, redis_arguments


@cache
def redis_program():
    with ThreadPoolExecutor() as thread:  # The caller may be inside an event loop.
        return thread.submit(asyncio.run, find_redis_server()).result()


def answers(client):
    with suppress(redis.ConnectionError):
        return client.ping()


class RedisProcess:
    """A real Redis that a test may pause, kill and start again on the same port."""

    def __init__(self, *arguments):
        """`arguments` go before those of the address."""
        self._arguments = [*map(str, arguments)]
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()

    def start(self):
        command = [redis_program(), *self._arguments, *self._address_arguments()]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        block_until(lambda: answers(self.client))

    def kill(self):
        self._process.kill()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def _address_arguments(self):
        return redis_arguments(self.port)


class SentinelProcess(RedisProcess):
    """A real Sentinel that monitors the Redis at `primary_port` as `index`, and needs no other's vote."""

    def __init__(self, folder, primary_port, *settings, password=None):
        super().__init__()
        self.address = f"127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0))
        lines = [f"sentinel monitor index 127.0.0.1 {primary_port} 1", "sentinel down-after-milliseconds index 500"]
        lines += [*settings, *[f"requirepass {password}"] * bool(password)]
        file = folder / f"sentinel-{self.port}.conf"
        file.write_text("\n".join(lines) + "\n")
        self._arguments = [file, "--sentinel"]

    def _address_arguments(self):
        return ["--bind", "127.0.0.1", "--port", str(self.port)]
