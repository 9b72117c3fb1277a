"""Pulls between two workers, ordered as a router would."""

import asyncio

import pytest
import trustme

from tests.support.certificates import write_certificates
from tests.support.cluster import prompt
from tests.support.commands import Command
from tests.support.pulls import run_job
from tests.support.waiting import until
from warmroute_host.tls import CertificateFiles, read_authorities
from warmroute_workers.serving import peers

TEXT = prompt(0, 1601)
"""A simulated worker asks for two blocks at a time, so this takes 50 answers."""


async def run(worker, token_ids=TEXT, source=None, **access):
    return await run_job(worker.member.address, token_ids, source and source.member.pull_address, **access)


def answer_only(peer, fetches):
    """Returns the list of all fetches that the peer gets."""
    service, seen = peer.running.service, []
    on_fetch = service.on_fetch

    def answer_some(fetch, send):
        seen.append(fetch)
        if len(seen) <= fetches:
            on_fetch(fetch, send)

    service.on_fetch = answer_some
    return seen


async def test_a_peer_serves_from_its_device_its_host_memory_and_its_disk(cluster, tmp_path):
    peer = await cluster.add_worker("peer", cache_tokens=1616, host_cache_gib=0.05, disk_cache=str(tmp_path))
    _, output = await run(peer)
    await run(peer, prompt(1, 1000))
    assert await run(await cluster.add_worker("puller"), source=peer) == (1600, output)
    await cluster.until_idle()


async def test_a_peer_that_holds_less_than_was_thought_gives_what_it_has(cluster):
    peer = await cluster.add_worker("peer")
    await run(peer, TEXT[:500])
    assert (await run(await cluster.add_worker("puller"), source=peer))[0] == 496


@pytest.mark.parametrize("fault", ["dies", "freezes"])
async def test_a_peer_that_fails_in_mid_pull_costs_only_time_and_holds_up_nobody_else(cluster, fault, monkeypatch):
    monkeypatch.setattr(peers, "_PATIENCE_SECONDS", 60 if fault == "dies" else 1)
    peer, puller = await cluster.add_worker("peer"), await cluster.add_worker("puller")
    _, output = await run(peer)
    seen = answer_only(peer, 5)
    pulling = asyncio.create_task(run(puller, source=peer))
    await until(lambda: len(seen) == 5 + peers._OPEN_FETCHES)
    if fault == "dies":
        await run(puller, prompt(1, 100))
        assert not pulling.done()
        await cluster.workers.pop("peer").stop()
    assert await pulling == (160, output)
    if fault == "freezes":
        assert puller.core.loader.gauges[-1].load_seconds >= 1
    await cluster.until_idle()


async def test_a_caller_that_leaves_in_mid_pull_leaves_nothing_pinned(cluster, monkeypatch):
    monkeypatch.setattr(peers, "_PATIENCE_SECONDS", 60)
    peer, puller = await cluster.add_worker("peer"), await cluster.add_worker("puller")
    seen = answer_only(peer, 0)
    pulling = asyncio.create_task(run(puller, source=peer))
    await until(lambda: seen)
    assert puller.core.cache.pool.pinned_pages
    pulling.cancel()
    await cluster.until_idle()


@pytest.mark.parametrize(
    ("own", "theirs", "cause"),
    [
        ("a", {"secret": "a"}, None),
        ("a", {"secret": "b"}, "admits only routers that have its --cluster-secret"),
        ("", {"secret": "b"}, "admits only routers that have its --cluster-secret"),
        ("a", {}, "does not have this worker's --cluster-secret"),
        ("", {"draft": "head"}, "another model, dtype or layout"),
    ],
)
async def test_kv_moves_only_between_workers_with_one_secret_and_one_kind(cluster, caplog, own, theirs, cause):
    peer, puller = await cluster.add_worker("peer", **theirs), await cluster.add_worker("puller", secret=own)
    _, output = await run(peer, secret=theirs.get("secret", ""))
    assert await run(puller, source=peer, secret=own) == (0 if cause else 1600, output)
    assert (cause or "") in caplog.text


async def test_a_peer_that_has_gone_costs_only_time(cluster, caplog):
    peer, puller = await cluster.add_worker("peer"), await cluster.add_worker("puller")
    _, output = await run(peer)
    await cluster.workers.pop("peer").stop()
    assert await run(puller, source=peer) == (0, output)
    assert "no greeting" in caplog.text


async def test_workers_that_share_a_certificate_pull_over_tls_and_trust_no_other(cluster, tmp_path, caplog):
    ours, theirs = (write_certificates(tmp_path / name) for name in ("ours", "theirs"))
    workers = []
    for number, files in enumerate((ours, ours, theirs)):
        worker = await cluster.add_worker(f"w{number}", secret="a", certificate=CertificateFiles(files.both))
        workers.append((worker, {"secret": "a", "authorities": read_authorities(files.ca)}))
    peer = workers[0][0]
    assert [(await run(w, source=None if w is peer else peer, **access))[0] for w, access in workers] == [0, 1600, 0]
    assert "its TLS does not fit this worker's --cluster-tls-ca" in caplog.text


async def test_a_worker_that_is_given_the_authority_pulls_from_a_peer_with_another_certificate(cluster, tmp_path):
    authority = trustme.CA()
    ours, theirs = (write_certificates(tmp_path / name, authority) for name in ("ours", "theirs"))
    access = {"secret": "a", "authorities": read_authorities(ours.ca)}
    flags = ("--redis", cluster.redis.url, "--cluster", "test", "--cluster-secret", "a")
    tls = ("--cluster-tls-cert", ours.both, "--cluster-tls-ca", ours.ca)
    with Command("worker", cluster.model, "--simulated", *flags, *tls) as puller:
        peer = await cluster.add_worker("peer", secret="a", certificate=CertificateFiles(theirs.both))
        _, output = await run(peer, **access)
        _, address = (await asyncio.to_thread(puller.wait_for, r"Serving cluster (.+) at (\S+)\n")).groups()
        assert await run_job(address, TEXT, peer.member.pull_address, **access) == (1600, output)
