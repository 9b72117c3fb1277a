"""The status page while workers, routers and what stands in front of them fail."""

import asyncio
import re
import signal
from contextlib import ExitStack

from aiohttp import web

from tests.support.cluster import GREEDY, prompt
from tests.support.commands import FREE_PORTS, Command
from tests.support.waiting import until


async def expect_dimmed_figures_with_their_time(page, cause):
    await page.until_shown("#trouble", cause)
    await page.evaluate("scrollTo(0, document.body.scrollHeight)")
    assert await page.evaluate("scrollY") > 100
    assert await page.is_in_sight("#trouble")
    assert re.search(r"The figures are from \d\d:\d\d:\d\d\.$", await page.text("#trouble"))
    assert await page.opacity("main") < 1


async def expect_live_figures(page):
    await page.until_shown("#workers", "serving")
    await page.until_hidden("#trouble")
    assert await page.opacity("main") == 1


async def test_each_killed_worker_is_shown_as_lost_with_the_reason_and_an_alarm(page, cluster):
    router = await cluster.add_router()
    with ExitStack() as stack:
        flags = "--redis", cluster.redis.url, "--cluster=test", "--simulated"
        one, two = (stack.enter_context(Command("worker", cluster.model, *flags, f"--name={name}")) for name in "ab")
        await until(lambda: len(router.workers) == 2, seconds=60)
        await page.open(router.running.http_url)
        await expect_live_figures(page)
        one.process.kill()
        await page.until_shown("#trouble", "1 worker lost: a.")
        two.process.kill()
        await page.until_shown("#trouble", "No worker can serve, so requests fail. 2 workers lost: b, a.")
    await page.open(router.running.http_url)  # The router remembers, not the page.
    await page.until_shown("#workers", "lost")
    rows = await page.rows("workers")
    assert [name for name, _ in rows] == ["b", "a"]
    assert all(re.fullmatch(r"lost at [\d:]{8}: .*connection.*", state, re.IGNORECASE) for _, state in rows)


async def test_a_frozen_or_killed_router_dims_the_figures(page, cluster):
    await cluster.add_worker("w")
    with Command("router", cluster.model, "--redis", cluster.redis.url, "--cluster=test", *FREE_PORTS) as router:
        await asyncio.to_thread(router.wait_for, "Status ")
        await page.open(re.search(r"Status (\S+)", router.stdout)[1])
        await expect_live_figures(page)
        router.process.send_signal(signal.SIGSTOP)
        await expect_dimmed_figures_with_their_time(page, "does not answer in time")
        router.process.send_signal(signal.SIGCONT)
        await expect_live_figures(page)
        router.process.kill()
        await expect_dimmed_figures_with_their_time(page, "The router does not answer. ")


async def test_a_gateways_own_page_dims_the_figures(page, cluster, gateway):
    await cluster.start(1)
    gateway.target, passing = cluster.routers[0].running.http_url, gateway.intercept
    await page.open(gateway.url)
    for status in (502, 200):  # The second is a page to log in.
        gateway.intercept = passing
        await expect_live_figures(page)
        gateway.intercept = lambda _, status=status: asyncio.sleep(0, web.Response(status=status, text="<html>"))
        await expect_dimmed_figures_with_their_time(page, f"gave status {status}")


async def test_a_request_that_moved_says_so_and_a_drained_worker_raises_no_alarm(page, cluster):
    client = await cluster.start(1)
    first = cluster.workers["worker-0"]
    first.gate.close_after(3)
    generating = asyncio.create_task(client.generate(prompt(1, 40), max_tokens=10, **GREEDY))
    await until(lambda: first.gate.is_blocking)
    await cluster.add_worker("worker-1")
    await first.running.drain(30)
    await generating
    await page.open(cluster.routers[0].running.http_url)
    await page.until_shown("#requests", "moved once")
    await page.until_shown("#workers", "left at")
    assert await page.text("#trouble") == ""
