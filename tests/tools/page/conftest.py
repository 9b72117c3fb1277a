import asyncio
from contextlib import AsyncExitStack

import aiohttp
import pytest
from aiohttp import web

from tests.support.browser import open_browser
from tests.support.chat import write_chat_model
from tests.support.fleets import Fleet


@pytest.fixture
async def page(program):
    async with open_browser(program("chromium"), program("chromedriver")) as browser:
        await browser.resize(1120, 600)
        yield browser


@pytest.fixture
async def fleet(redis_server, tmp_path):
    model, _ = write_chat_model(tmp_path / "model")
    async with AsyncExitStack() as stack:
        yield Fleet(redis_server, model, stack)


class Gateway:
    """Stands between the page and a router. `intercept` may hold a request up, or answer it itself."""

    def __init__(self, http):
        self.url = self.target = ""
        self.intercept = lambda _body: asyncio.sleep(0)
        self._http = http

    async def handle(self, request):
        body = await request.read()
        if (answer := await self.intercept(body)) is not None:
            return answer
        headers = {"Content-Type": "application/json"}
        async with self._http.request(request.method, self.target + request.path, data=body, headers=headers) as reply:
            return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)


@pytest.fixture
async def gateway():
    async with aiohttp.ClientSession() as http:
        gateway = Gateway(http)
        runner = web.ServerRunner(web.Server(gateway.handle), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        gateway.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        yield gateway
        await runner.cleanup()
