"""A page of another origin calls a router, in a real browser."""

from tests.support.browser import open_browser
from warmroute_router.tenants import ApiKey

CALL = """fetch(arguments[0] + "/v1/completions", {
  method: "POST",
  headers: {"Authorization": "Bearer k", "Content-Type": "application/json", "X-Request-Id": "mine"},
  body: JSON.stringify({prompt: "hi", max_tokens: 2, stream: true}),
}).then(async (reply) => [reply.headers.get("x-request-id"), (await reply.text()).includes("[DONE]")], () => "blocked")
"""


async def test_a_page_may_call_only_a_router_that_names_its_origin(program, cluster):
    await cluster.start(1)
    origin = cluster.routers[0].running.http_url
    keys = (ApiKey.parse("k"),)
    naming = await cluster.add_router(api_keys=keys, allowed_origins=(origin,))
    other = await cluster.add_router(api_keys=keys, allowed_origins=("https://chat.example.com",))
    async with open_browser(program("chromium"), program("chromedriver")) as page:
        await page.open(f"{origin}/health")
        assert await page.evaluate(CALL, naming.running.http_url) == ["mine", True]
        assert await page.evaluate(CALL, other.running.http_url) == "blocked"
