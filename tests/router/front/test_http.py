"""What HTTP clients do beside sending plain JSON: upgrade offers, compressed bodies, and browsers' preflights."""

import asyncio
import gzip
import json
import zlib

import aiohttp
import pytest

from tests.support.observing import read_records
from warmroute_router.front import encodings
from warmroute_router.front.http_protocol import MAX_HEAD_BYTES
from warmroute_router.tenants import ApiKey

BODY = b'{"prompt": "hello", "max_tokens": 1}'
OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\n"
PAGE = "https://chat.example.com"


async def read_reply(reader):
    head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
    body = await reader.readexactly(int(head.split("content-length: ")[1].split()[0]))
    return head.split("\r\n")[0], json.loads(body)


async def test_an_offer_to_upgrade_is_passed_over_and_the_body_kept(cluster):
    await cluster.start(1)
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.routers[0].running.config.http_port)
    start = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n" + OFFER
    sized = start + b"Content-Length: %d\r\n\r\n" % len(BODY)
    chunked = start + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)

    writer.write(sized + BODY + chunked)
    replies = [await read_reply(reader), await read_reply(reader)]
    writer.write(sized.replace(b"Host", b"Expect: 100-continue\r\nHost"))
    assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
    writer.write(BODY)
    replies.append(await read_reply(reader))
    assert [(status, reply["usage"]["prompt_tokens"]) for status, reply in replies] == [("http/1.1 200 ok", 5)] * 3

    writer.write(b"CONNECT /health HTTP/1.1\r\nHost: x\r\n\r\n")
    assert " 405 " in (await read_reply(reader))[0]
    writer.close()


async def test_compressed_bodies(cluster, chat_tokenizer, monkeypatch):
    await cluster.start(1)
    monkeypatch.setattr(encodings, "MAX_MESSAGE_BYTES", 1000)
    chat = b'{"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1}'
    for path, encoding, body, status, words in [
        ("/v1/completions", "gzip", gzip.compress(BODY), 200, '"completion_tokens":1'),
        ("/v1/messages", "GZIP", gzip.compress(chat), 200, '"output_tokens":1'),
        ("/tokenize", "deflate", zlib.compress(BODY), 200, '"count":'),
        ("/v1/completions", "identity", BODY, 200, '"completion_tokens":1'),
        ("/v1/completions", "br", BODY, 415, "'br'"),
        ("/v1/completions", "gzip", BODY, 400, "Content-Encoding"),
        ("/v1/completions", "gzip", gzip.compress(BODY)[:-4], 400, "cut short"),
        ("/v1/completions", "gzip", gzip.compress(BODY + b" " * 1000), 413, "unpacked"),
    ]:
        url = cluster.routers[0].running.http_url + path
        async with aiohttp.request("POST", url, data=body, headers={"Content-Encoding": encoding}) as response:
            assert (response.status, words in await response.text()) == (status, True), (path, encoding)


async def call_from(origin, router, method, **headers):
    url = router.running.http_url + "/v1/completions"
    body = BODY if method == "POST" else None
    if method == "OPTIONS":
        headers |= {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key,x-other"}
    async with aiohttp.request(method, url, data=body, headers={"Origin": origin, **headers}) as response:
        await response.read()
        return response


async def test_only_pages_of_the_named_origins_may_call(cluster, tmp_path):
    await cluster.add_worker("w")
    log = tmp_path / "usage.jsonl"
    router = await cluster.add_router(allowed_origins=(PAGE,), api_keys=(ApiKey.parse("k"),), usage_log=str(log))

    preflight = await call_from(PAGE, router, "OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Origin"]) == (200, PAGE)
    assert preflight.headers["Access-Control-Allow-Headers"] == "x-api-key,x-other"
    for key, status in (("k", 200), ("wrong", 401)):
        response = await call_from(PAGE, router, "POST", **{"x-api-key": key})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
        assert {"x-request-id", "*"} <= set(response.headers["Access-Control-Expose-Headers"].split(", "))

    for method, status in (("OPTIONS", 403), ("POST", 401)):
        response = await call_from(f"{PAGE}.example.org", router, method)
        assert (response.status, response.headers["Vary"]) == (status, "origin")
        assert "Access-Control-Allow-Origin" not in response.headers
    assert [record["outcome"] for record in await read_records(log, 3)] == ["ok", *["unauthenticated"] * 2]

    assert (await call_from(PAGE, await cluster.add_router(), "OPTIONS")).status == 403
    assert (await call_from(PAGE, await cluster.add_router(allowed_origins=("*",)), "OPTIONS")).status == 200


async def test_when_files_run_short_only_a_connection_between_two_requests_gives_way(cluster, monkeypatch):
    port = (await cluster.add_router()).running.config.http_port
    used, new, begun = [await asyncio.open_connection("127.0.0.1", port) for _ in range(3)]
    request = b"GET /health HTTP/1.1\r\n\r\n"
    for reader, writer in (begun, used):
        writer.write(request)
        await read_reply(reader)
        writer.write(request[:9] * (reader is begun[0]))
    monkeypatch.setattr("warmroute_router.front.http_server._IDLE_WHEN_CROWDED_SECONDS", 0)
    monkeypatch.setattr("warmroute_router.front.acceptor.lies_in_reserve", lambda *_: True)
    crowding = await asyncio.open_connection("127.0.0.1", port)

    assert await asyncio.wait_for(used[0].read(), 10) == b""
    for (reader, writer), rest in ((new, request), (begun, request[9:])):
        writer.write(rest)
        assert (await read_reply(reader))[0] == "http/1.1 200 ok"
    for _, writer in (used, new, begun, crowding):
        writer.close()


async def test_a_head_without_end_is_refused(cluster):
    port = (await cluster.add_router()).running.config.http_port
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /health HTTP/1.1\r\n\r\n")
    await read_reply(reader)
    writer.write(b"GET /health HTTP/1.1\r\nanthropic-beta: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
    assert b"headers exceed" in await asyncio.wait_for(reader.read(), 20)
    writer.close()


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\n\r\nGET /hea"])
async def test_a_connection_that_sends_no_whole_head_is_closed_but_a_slow_body_is_not(cluster, monkeypatch, sent):
    monkeypatch.setattr("warmroute_router.front.http_server._IDLE_CONNECTION_SECONDS", 0.3)
    await cluster.start(1)
    port = cluster.routers[0].running.config.http_port
    slow_reader, slow_writer = await asyncio.open_connection("127.0.0.1", port)
    slow_writer.write(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(BODY))
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    *whole, rest = sent.split(b"\r\n\r\n")
    for head in whole:
        writer.write(head + b"\r\n\r\n")
        await read_reply(reader)
    writer.write(rest)

    assert await asyncio.wait_for(reader.read(), 10) == b""
    slow_writer.write(BODY)
    assert (await read_reply(slow_reader))[0] == "http/1.1 200 ok"
    writer.close()
    slow_writer.close()
