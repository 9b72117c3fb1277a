"""Calls a chosen one of the router processes that share a port."""

import asyncio
import http.client
import json
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from tests.support.observing import parse_samples


def router_processes(parent_id=None):
    """The live ones, by number."""
    found = {}
    for child in psutil.Process(parent_id).children():
        with suppress(psutil.Error):
            arguments = child.cmdline()
            if "warmroute.local.router_main" in arguments:
                found[int(arguments[-1])] = child
    return found


class Caller:
    """One HTTP connection."""

    def __init__(self, url, tls=None):
        address = urlsplit(url).netloc
        self.connection = (
            http.client.HTTPSConnection(address, context=tls) if tls else http.client.HTTPConnection(address)
        )

    async def send(self, path, body=None, key="a", **headers):
        """Returns the status and the text."""

        def call():
            all_headers = {"x-api-key": key, **headers}
            self.connection.request("POST" if body else "GET", path, body and json.dumps(body), all_headers)
            response = self.connection.getresponse()
            return response.status, response.read().decode()

        return await asyncio.to_thread(call)

    async def get(self, path, key="a"):
        status, text = await self.send(path, key=key)
        assert status == 200, text
        return parse_samples(text) if path == "/metrics" else json.loads(text)

    async def complete(self, prompt, key="a", **headers):
        status, _ = await self.send("/v1/completions", {"prompt": prompt, "max_tokens": 1}, key, **headers)
        return status


async def caller_of(process, url, tls=None):
    """Connects until the kernel picks this process."""
    while True:
        caller = Caller(url, tls)
        await caller.get("/health")
        if caller.connection.sock.getsockname() in [each.raddr for each in process.net_connections()]:
            return caller
        caller.connection.close()
