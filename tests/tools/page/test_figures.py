"""What the status page shows of requests, workers, models and tenants."""

import json

import aiohttp

from tests.support.cluster import prompt
from tests.support.fleets import name_of
from tests.support.models import write_adapter, write_checkpoint
from tests.support.smol import SMOL
from warmroute_host.settings import ModelEntry, Settings, TenantEntry
from warmroute_router.tenants import ApiKey

NOTES = " ".join(f"Ferry {number} leaves pier {number * 7 % 31}." for number in range(50))
POD = "vllm-llama-3-70b-instruct-fp8-production-europe-west4-7d9c8b6f5d-"


async def open_page(page, router, when_shown=("#workers", "serving")):
    await page.open(router.running.http_url)
    await page.until_shown(*when_shown)


async def test_a_request_of_many_prompts_has_its_replys_totals(page, cluster):
    client = await cluster.start(1)
    cached = [prompt(label, 40) for label in range(4)]
    await client.generate(cached, max_tokens=1)
    usage = (await client.generate([prompt(label, 40) for label in range(4, 20)] + cached, max_tokens=1)).usage
    await open_page(page, cluster.routers[0], ("#requests", "800"))
    assert (usage.prompt_tokens, usage.cached_tokens) == (800, 128)
    assert (await page.rows("requests"))[0][4:7] == ["800", "–", "128"]  # noqa: RUF001
    assert await page.evaluate("document.querySelector('#hit-plot i[title]') !== null")
    assert await page.text("#hit-plot-top") == "100.0%"
    assert (await page.text("#wait-plot-top")).endswith("s")


async def test_long_names_are_whole_and_a_phone_sees_every_cell(page, cluster):
    for ending in ("x2k9p", "q7w4m"):
        await cluster.add_worker(POD + ending)
    router = await cluster.add_router()
    for _ in range(2):
        await router.client.generate(prompt(1, 40), max_tokens=1)
    await open_page(page, router, ("#requests", "32"))
    cut_off = """[...document.querySelectorAll("main, .card, td")].filter((each) =>
        each.scrollWidth > each.clientWidth + 1 || each.getBoundingClientRect().right > innerWidth).length"""
    for width in (1120, 830, 390):
        await page.resize(width, 800)
        assert await page.evaluate(f"[innerWidth, {cut_off}]") == [width, 0]
        assert [row[0] for row in await page.rows("workers")] == [POD + "q7w4m", POD + "x2k9p"]
        for selector in ("#workers .cache .bar", "#requests td:nth-child(7)"):
            await page.evaluate("document.querySelector(arguments[0]).scrollIntoView({block: 'center'})", selector)
            assert await page.is_in_sight(selector)


async def test_a_selected_id_stays_selected_under_traffic(page, cluster):
    client = await cluster.start(1)
    await client.generate(prompt(1, 40), max_tokens=1)
    await open_page(page, cluster.routers[0], ("#requests", "ok"))
    request_id = await page.text("#requests .id")
    await page.click("#requests .id")
    for tokens, count in ((777, 1), (888, 60)):  # The second lot pushes it off the list.
        for _ in range(count):
            await client.generate(prompt(2, tokens), max_tokens=1)
        await page.until_shown("#exact-note", f"of {2 if count == 1 else 62} prompts")
        await page.until_shown("#requests tr", str(tokens))
        assert (await page.evaluate("String(getSelection())")).strip() == request_id


async def test_real_weights_with_a_host_tier(page, cluster):
    cluster.model = SMOL
    client = await cluster.start(1, simulated=False, device="cpu", cache_tokens=128, host_cache_gib=0.05)
    for label in (1, 2, 3, 1):
        usage = (await client.generate(prompt(label, 100), max_tokens=1)).usage
    assert usage.cached_tokens == usage.prompts[0].loaded_tokens == 96
    await open_page(page, cluster.routers[0], ("#workers", "96 loaded"))
    ((_, engine, *_, cache),) = await page.rows("workers")
    assert (engine, " of 128" in cache, "host memory: " in cache) == ("torch, cpu", True, True)
    assert (await page.rows("requests"))[0][4:8] == ["100", "96", "96", "96 loaded"]
    assert await page.text("#saved") not in ("0 ms", "unknown")
    await page.click("#kind option[value=messages]")
    await page.paste("#prompt", json.dumps({"prompt": prompt(2, 100)}))
    await page.click("#explain-form button")
    await page.until_shown("#offers", "96 from host memory")


async def test_adapters_are_named_and_can_be_explained(page, cluster, tmp_path):
    cluster.model = write_checkpoint(tmp_path / "model")
    adapters = (("tuned", write_adapter(tmp_path / "adapter", cluster.model)),)
    client = await cluster.start(1, simulated=False, device="cpu", cache_tokens=1024, adapters=adapters)
    await client.generate("a" * 40, model="tuned", max_tokens=1)
    await open_page(page, cluster.routers[0], ("#workers", "with tuned"))
    assert (await page.rows("requests"))[0][1].endswith("tuned")
    await page.paste("#prompt", "a" * 40)
    for model, cached in (("tuned", 32), ("toy", 0)):
        await page.click(f"#model option[value={model}]")
        await page.click("#explain-form button")
        await page.until_shown("#verdict", f"has {cached} of them cached")


async def test_counts_that_a_server_does_not_tell_are_unknown_and_not_zero(page, fleet):
    silent = await fleet.stand_in("silent", prompt_tokens_details=False, events_port=None)
    telling = await fleet.stand_in("chat")
    await fleet.start(silent, telling, settings=Settings(models={"chat": ModelEntry(aliases=("claude-*",))}))
    await fleet.until_serving(silent=[silent], chat=[telling])
    assert await fleet.who_answers("silent", "a" * 500) == name_of(silent)
    await open_page(page, fleet, ("#requests", "ok"))
    await page.until_shown("#hit-rate-note", "do not tell")
    assert [await page.text(figure) for figure in ("#hit-rate", "#saved", "#exact")] == ["unknown"] * 3
    assert (await page.rows("requests"))[0][6] == "unknown"
    assert "--enable-prompt-tokens-details" in await page.text("#worker-notes")
    assert await page.evaluate("document.querySelector('#hit-plot i[title]')") is None

    for _ in range(2):
        await fleet.who_answers("claude-next", "a" * 40)
    await page.until_shown("#hit-rate-note", "39.0% since the start, where it is known")
    await page.until_shown("#exact-note", "of 2 prompts")
    assert [(row[0], row[1], row[-1]) for row in await page.rows("models")] == [
        ("chat also claude-*", "1", "39.0%"),
        ("silent", "1", "unknown"),
    ]
    await silent.stop()
    await page.until_shown("#trouble", "No worker can serve silent.")


async def test_an_admin_sees_tenants_and_lost_prefill_by_reason(page, cluster):
    await cluster.add_worker("w")
    keys = tuple(ApiKey.parse(f"{name}={name}") for name in ("ops", "search"))
    settings = Settings(tenants={"ops": TenantEntry(admin=True)})
    router = await cluster.add_router(api_keys=keys, settings=settings)
    for clock in ("10:00", "10:01", "10:02"):
        fields = {"prompt": f"{NOTES[:64]} It is {clock}. {NOTES[64:964]}", "max_tokens": 1}
        url = f"{router.running.http_url}/v1/completions"
        async with aiohttp.request("POST", url, json=fields, headers={"x-api-key": "search"}) as response:
            assert response.status == 200
    await page.open(router.running.http_url)
    await page.give_key("ops")
    await page.until_shown("#tenants", "search")
    assert ["search", "3", "0", "2,934", "128", "3"] in await page.rows("tenants")
    assert [row[1].split()[1] for row in await page.rows("requests")] == ["search,"] * 3
    reason, _, prompts, advice = (await page.rows("misses"))[0]
    assert (reason, prompts, len(advice) > 20) == ("changed", "2", True)
    assert "changed" in (await page.rows("requests"))[0][7]
    await page.click("#forget-key")
    await page.give_key("search")
    await page.until_shown("#misses", "changed")
    assert await page.text("#tenants-card") == ""
