"""Headless Chromium, through as much of the WebDriver protocol as the tests need."""

import base64
import os
import tempfile
from contextlib import asynccontextmanager

import aiohttp

from tests.support.commands import Command
from tests.support.ports import free_port
from tests.support.waiting import until

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser:
    def __init__(self, http, url):
        self._http, self._url = http, url

    async def call(self, path, method="POST", **fields):
        async with self._http.request(method, self._url + path, json=fields if method == "POST" else None) as response:
            value = (await response.json())["value"]
        assert response.ok, value
        return value

    async def open(self, url):
        await self.call("/url", url=url)

    async def evaluate(self, expression, *arguments):
        return await self.call("/execute/sync", script=f"return {expression}", args=arguments)

    async def text(self, selector):
        """Empty while it is not shown."""
        return await self.call(f"{await self._find(selector)}/text", "GET")

    async def until_shown(self, selector, text):
        async def is_shown():
            return text in await self.text(selector)

        await until(is_shown)

    async def rows(self, body_id):
        cells = "[...document.getElementById(arguments[0]).rows].map((r) => [...r.cells].map((c) => c.textContent))"
        return await self.evaluate(cells, body_id)

    async def type(self, selector, text):
        field = await self._find(selector)
        await self.call(f"{field}/clear")
        await self.call(f"{field}/value", text=text)

    async def click(self, selector):
        await self.call(f"{await self._find(selector)}/click")

    async def screenshot(self):
        return base64.b64decode(await self.call("/screenshot", "GET"))

    async def _find(self, selector):
        (element,) = (await self.call("/element", using="css selector", value=selector)).values()
        return f"/element/{element}"


@asynccontextmanager
async def open_browser(chromium, chromedriver, *flags):
    port = free_port()
    with tempfile.TemporaryDirectory() as profile, Command(f"--port={port}", program=[chromedriver]) as driver:
        await until(lambda: "started successfully" in driver.stdout)
        flags = [*_FLAGS, *flags, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        options = {"goog:chromeOptions": {"binary": chromium, "args": flags}, "goog:loggingPrefs": {"browser": "ALL"}}
        async with aiohttp.ClientSession() as http:
            url = f"http://127.0.0.1:{port}/session"
            session = await Browser(http, url).call("", capabilities={"alwaysMatch": options})
            browser = Browser(http, f"{url}/{session['sessionId']}")
            try:
                yield browser
            finally:
                await browser.call("", "DELETE")
