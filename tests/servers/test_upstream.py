"""The HTTP client, against servers that write exactly the bytes that a test gives them."""

import asyncio
import resource
import ssl
from contextlib import asynccontextmanager, closing

import pytest
import trustme

from tests.support.certificates import write_certificates
from tests.support.waiting import until
from warmroute_host.tls import CertificateFiles, read_authorities
from warmroute_proto.errors import UpstreamError
from warmroute_servers import upstream as upstream_module
from warmroute_servers.backend import Server
from warmroute_servers.upstream import ServerLostError, Upstream

OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: 5\r\n\r\nhello"
CLOSE = None


@asynccontextmanager
async def serving(*replies, piece_bytes=2**16, path="", tls=None):
    """Each request gets the next reply, which is a list of bytes and CLOSE. Yields a client, and the requests."""
    replies, requests = list(replies), []

    async def serve(reader, writer):
        with closing(writer):
            while head := await reader.read(2**16):
                requests.append((writer, head))
                for part in replies.pop(0):
                    if part is CLOSE:
                        return
                    for at in range(0, len(part), piece_bytes):
                        writer.write(part[at : at + piece_bytes])
                        await asyncio.sleep(0)

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        url = f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}{path}"
        with closing(Upstream(Server(url, api_key="key"))) as upstream:
            yield upstream, requests


@pytest.mark.parametrize("piece_bytes", [1, 2**16])
@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        ([WHOLE], 1),
        ([OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"], 1),
        ([b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + WHOLE], 1),
        ([OK + b"connection: close\r\ncontent-length: 5\r\n\r\nhello"], 2),
        ([b"HTTP/1.0 200 OK\r\n\r\nhello", CLOSE], 2),
    ],
)
async def test_a_reply_is_read_however_it_is_framed_and_cut(reply, connections, piece_bytes):
    async with serving(reply, reply, piece_bytes=piece_bytes) as (upstream, requests):
        assert [await upstream.ask("/a") for _ in range(2)] == [b"hello"] * 2
    assert len({writer for writer, _ in requests}) == connections


async def test_a_request_has_the_urls_path_the_key_and_its_length():
    async with serving([WHOLE], path="/vllm") as (upstream, requests):
        await upstream.ask("/tokenize", {"a": "é"})
    lines = requests[0][1].decode().split("\r\n")
    assert lines[0] == "POST /vllm/tokenize HTTP/1.1"
    assert {"Authorization: Bearer key", "Content-Length: 10", '{"a":"é"}'} <= set(lines)


@pytest.mark.parametrize(
    "reply",
    [[CLOSE], [WHOLE[:-1], CLOSE], [OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n", CLOSE], [b"SSH-2.0\r\n"]],
)
async def test_a_reply_that_breaks_off_is_lost_and_not_asked_for_again(reply):
    async with serving(reply, [WHOLE]) as (upstream, requests):
        with pytest.raises(ServerLostError):
            await upstream.ask("/a")
    assert len(requests) == 1


@pytest.mark.parametrize(("second", "is_repeated"), [([CLOSE], True), ([WHOLE[:9], CLOSE], False)])
async def test_a_request_goes_again_only_if_a_kept_connection_closes_without_a_word(second, is_repeated):
    async with serving([WHOLE], second, [WHOLE]) as (upstream, _):
        await upstream.ask("/a")
        (outcome,) = await asyncio.gather(upstream.ask("/a"), return_exceptions=True)
    assert (outcome == b"hello") is is_repeated


async def test_a_connection_that_has_been_idle_for_long_is_not_used(monkeypatch):
    monkeypatch.setattr(upstream_module, "_IDLE_SECONDS", 0)
    async with serving([WHOLE], [WHOLE]) as (upstream, requests):
        for _ in range(2):
            await upstream.ask("/a")
        await until(requests[0][0].is_closing)


async def test_a_refusal_keeps_its_status():
    async with serving([b"HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\nno"]) as (upstream, _):
        with pytest.raises(UpstreamError, match="no") as refusal:
            await upstream.ask("/a")
    assert refusal.value.status == 401


async def test_an_https_server_must_have_a_trusted_certificate_for_its_name(tmp_path):
    files = write_certificates(tmp_path)
    ours, others = (read_authorities(each.ca) for each in (files, write_certificates(tmp_path / "other")))
    async with serving([WHOLE], tls=CertificateFiles(files.both).load().context) as (upstream, _):
        for authorities in (b"", others):
            with pytest.raises(ServerLostError, match=r"certificate verify failed: .*--server-tls-ca"):
                await Upstream(Server(upstream.server.url, authorities=authorities)).ask("/a")
        with closing(Upstream(Server(upstream.server.url, authorities=ours))) as trusting:
            assert await trusting.ask("/a") == b"hello"
        with pytest.raises(ServerLostError, match="if it has TLS, write https://"):
            await Upstream(Server(upstream.server.url.replace("https", "http"))).ask("/a")

    authority, misnamed = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("elsewhere.invalid").configure_cert(misnamed)
    authorities = read_authorities(write_certificates(tmp_path, authority).ca)
    async with serving([WHOLE], tls=misnamed) as (upstream, _):
        with pytest.raises(ServerLostError, match="IP address mismatch"):
            await Upstream(Server(upstream.server.url, authorities=authorities)).ask("/a")


async def test_an_https_url_for_a_server_without_tls_is_named():
    async with serving([b"HTTP/1.1 400 Bad Request\r\n\r\n"]) as (upstream, _):
        with pytest.raises(ServerLostError, match="if it has no TLS, write http://"):
            await Upstream(Server(upstream.server.url.replace("http", "https"))).ask("/a")


async def test_a_question_waits_out_a_lack_of_open_files_which_is_no_fault_of_the_server(monkeypatch):
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    monkeypatch.setattr(upstream_module, "file_limit", lambda: resource.setrlimit(resource.RLIMIT_NOFILE, usual))
    async with serving([WHOLE]) as (upstream, _):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, usual[1]))  # Until the lack has been noticed.
        try:
            assert await upstream.ask("/a") == b"hello"
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, usual)
