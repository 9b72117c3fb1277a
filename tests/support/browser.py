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
_CONTROL = "\ue009"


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
        shown = "(found) => found?.checkVisibility() ? found.innerText.trim() : ''"
        return await self.evaluate(f"({shown})(document.querySelector(arguments[0]))", selector)

    async def until_shown(self, selector, text):
        async def is_shown():
            return text in await self.text(selector)

        try:
            await until(is_shown)
        except AssertionError:
            raise AssertionError(f"{selector} lacks {text!r}; it has {await self.text(selector)!r}") from None

    async def until_hidden(self, selector):
        async def is_hidden():
            return not await self.text(selector)

        await until(is_hidden)

    async def is_in_sight(self, selector):
        box = await self.evaluate("document.querySelector(arguments[0]).getBoundingClientRect()", selector)
        width, height = await self.evaluate("[innerWidth, innerHeight]")
        return 0 <= box["left"] < box["right"] <= width and 0 <= box["top"] < box["bottom"] <= height

    async def opacity(self, selector):
        return await self.evaluate("Number(getComputedStyle(document.querySelector(arguments[0])).opacity)", selector)

    async def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        await self.call("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=metrics)

    async def paste(self, selector, text):
        """Through the clipboard, in place of the field's text."""
        await self.type(selector, "x")
        copy = """addEventListener("copy", (event) => {
            event.clipboardData.setData("text/plain", arguments[0]);
            event.preventDefault();
        }, {once: true})"""
        await self.evaluate(copy, text)
        await self.call(f"{await self._find(selector)}/value", text=f"{_CONTROL}acv")

    async def give_key(self, key):
        await self.until_shown("#key-form", "needs an API key")
        await self.type("#key", key)
        await self.click("#key-form button")

    async def rows(self, body_id):
        words = "(cell) => cell.innerText.trim().replace(/\\s+/g, ' ')"
        cells = f"[...document.getElementById(arguments[0]).rows].map((row) => [...row.cells].map({words}))"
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
