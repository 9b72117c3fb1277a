"""The status page's box that asks where a prompt would go."""

import asyncio

import pytest

from tests.support.chat import write_chat_model
from tests.support.waiting import until

LINES = "The ferry leaves\r\nthe old harbour every hour,\r\nand takes forty minutes."


@pytest.fixture
async def client(cluster, page, gateway, tmp_path):
    cluster.model, _ = write_chat_model(tmp_path / "model")
    client = await cluster.start(3)
    gateway.target = cluster.routers[0].running.http_url
    await page.open(gateway.url)
    await page.until_shown("#workers", "worker-2")
    return client


async def warm(client, content):
    """Gives the prompt's worker, once that is known to hold it."""
    (usage,) = (await client.generate(content, max_tokens=1)).usage.prompts

    async def is_published():
        return any(match.matched_tokens for match in (await client.explain(content)).prompts[0].workers)

    await until(is_published)
    return usage.worker


async def explain(page, text):
    await page.paste("#prompt", text)
    await page.click("#explain-form button")


async def test_the_sentence_has_the_cached_count_and_the_chosen_worker_comes_first(page, client):
    holders = {await warm(client, letter * 70): letter * 70 for letter in "abc"}
    worker = max(holders)
    assert worker != "worker-0"
    await explain(page, holders[worker])
    await page.until_shown("#verdict", f"Its 71 tokens would go to {worker}, which has 64 of them cached.")
    assert (await page.rows("offers"))[0][:2] == [worker, "64"]
    assert await page.text("#hint") == ""


async def test_the_newer_answer_stays_and_is_marked_once_it_is_old(page, client, cluster, gateway):
    release = asyncio.Event()

    async def hold_the_slow_one(body):
        if b"slow" in body:
            await release.wait()

    gateway.intercept = hold_the_slow_one
    worker = await warm(client, "a" * 70)
    await explain(page, "slow")
    await page.until_shown("#answer-state", "Asking")
    await explain(page, "a" * 70)
    await page.until_shown("#verdict", "Its 71 tokens")
    assert (await page.text("#answer-state"), await page.opacity("#answer")) == ("", 1)
    release.set()
    await cluster.workers[worker].stop()
    await page.until_shown("#answer-state", "the workers have changed since")
    assert "Its 71 tokens" in await page.text("#verdict")
    assert await page.opacity("#answer") < 1


async def test_pasted_crlf_and_a_chats_text_get_a_hint(page, client):
    await explain(page, LINES)
    await page.until_shown("#hint", "The pasted text had CRLF line ends")
    worker = await warm(client, LINES)
    await explain(page, LINES)
    await page.until_shown(
        "#hint", f"With CRLF line ends, which a browser changes to LF, its 72 tokens would go to {worker}"
    )

    question = "When does the next ferry leave the old harbour?"
    await explain(page, question)
    await page.until_shown("#hint", "If this is part of a chat")
    worker = await warm(client, {"messages": [{"role": "user", "content": question}]})
    await explain(page, question)
    await page.until_shown("#hint", "As a user's chat message")
    assert f"would go to {worker}" in await page.text("#hint")
