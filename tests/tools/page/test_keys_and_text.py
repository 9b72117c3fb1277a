"""The status page behind a key, and with markup in what it shows."""

from dataclasses import replace

import aiohttp

from warmroute_router.tenants import ApiKey

NAME = "<script>document.title = 'taken'</script>"
MARKUP = "<img src=x onerror=alert(1)>"
TEXT = "0123456789abcdef" * 4 + "!"


async def test_the_page_follows_a_cluster_behind_a_key_and_shows_markup_as_text(page, cluster):
    await cluster.add_worker(NAME)
    router = await cluster.add_router(api_keys=(ApiKey.parse("alice=key-a"), ApiKey.parse("bob=key-b")))
    url = router.running.http_url

    async def complete(key, request_id):
        headers, fields = {"x-api-key": key, "x-request-id": request_id}, {"prompt": TEXT, "max_tokens": 1}
        async with aiohttp.request("POST", f"{url}/v1/completions", json=fields, headers=headers) as response:
            assert response.status == 200

    await page.open(url)
    await page.give_key("wrong")
    await page.until_shown("#trouble", "not valid")
    assert await page.text("main") == ""
    await page.give_key("key-a")
    await page.until_shown("main", "No requests yet")
    assert [row[:2] for row in await page.rows("workers")] == [[NAME, "simulated"]]

    for key, request_id in (("key-b", "not alice's"), ("key-a", "first"), ("key-a", MARKUP)):
        await complete(key, request_id)
    await page.until_shown("#hit-rate-note", "49.2%")
    await page.until_shown("#hit-rate", "49.2%")
    assert [row[1:7] for row in await page.rows("requests")] == [
        [f"{MARKUP} toy", NAME, "ok", "65", "64", "64"],
        ["first toy", NAME, "ok", "65", "0", "0"],
    ]
    assert await page.text("#saved-note") == "estimated from 64 tokens"

    await page.type("#prompt", TEXT[:32] + MARKUP)
    await page.click("#explain-form button")
    await page.until_shown("#verdict", f"would go to {NAME}")
    ((_, predicted, _, reason),) = await page.rows("offers")
    assert (predicted, MARKUP[:16] in reason) == ("32", True)

    assert await page.evaluate("[document.title, document.scripts.length, document.images.length]") == [
        "warmroute",
        1,
        0,
    ]
    fetched = await page.evaluate("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert {address.startswith(f"{url}/") for address in fetched} == {True}
    assert [line for line in await page.call("/se/log", type="browser") if "401" not in line["message"]] == []


async def test_whoever_enters_the_next_key_finds_nothing_of_a_revoked_one(page, cluster):
    await cluster.add_worker("w")
    alice, bob = ApiKey.parse("alice=key-a"), ApiKey.parse("bob=key-b")
    running = (await cluster.add_router(api_keys=(alice, bob))).running
    await page.open(running.http_url)
    await page.give_key("key-a")
    await page.until_shown("#workers", "serving")
    await page.type("#prompt", "private " * 9)
    await page.type("#salt", "private")
    await page.click("#explain-form button")
    await page.until_shown("#offers", "private")
    running.reconfigure(replace(running.config, api_keys=(bob,)))
    await page.give_key("key-b")
    await page.until_shown("#workers", "serving")
    assert await page.evaluate("['prompt', 'salt'].map((id) => document.getElementById(id).value)") == ["", ""]
    assert "private" not in await page.evaluate("document.body.innerHTML")
    assert await page.text("#answer") == ""
