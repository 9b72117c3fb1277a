"""Routers with keys and tenants, and calls to them on every API."""

import json
from typing import NamedTuple

import aiohttp

from warmroute_host.settings import Settings, TenantEntry
from warmroute_router.tenants import ApiKey

KEYS = tuple(map(ApiKey.parse, ("ann=ann", "bob=bob", "ops=ops", "search/web=web", "search/indexer=indexer")))
"""Each key is its own name."""
CHAT, RESPONSES, MESSAGES = APIS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")


class Answer(NamedTuple):
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def id(self):
        return self.headers["x-request-id"]


def with_tenants(**entries):
    """Settings of a router."""
    return {
        "api_keys": KEYS,
        "settings": Settings(tenants={name: TenantEntry(**entry) for name, entry in entries.items()}),
    }


def chat_body(path, *texts, system="Be brief.", max_tokens=2, **fields):
    """`texts` are the user's and the assistant's in turn."""
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    own = {
        CHAT: {"messages": [{"role": "system", "content": system}, *turns], "max_tokens": max_tokens},
        RESPONSES: {"instructions": system, "input": turns, "max_output_tokens": max_tokens},
        MESSAGES: {"system": system, "messages": turns, "max_tokens": max_tokens},
    }
    return {"model": "toy", **own[path], **fields}


async def ask(router, path, body=None, key="ann", **headers):
    """`router` is a `Cluster`'s, or a URL."""
    url = (router if isinstance(router, str) else router.running.http_url) + path
    async with aiohttp.request(
        "POST" if body else "GET", url, json=body, headers={"x-api-key": key, **headers}
    ) as reply:
        return Answer(reply.status, {name.lower(): value for name, value in reply.headers.items()}, await reply.text())


async def complete(router, prompt, key="ann", **fields):
    return await ask(router, "/v1/completions", {"prompt": prompt, "max_tokens": 1, **fields}, key)
