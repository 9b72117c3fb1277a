"""Real Redis in the ways that operators set it up: behind Sentinel, as a replica, in cluster mode and with an ACL."""

import re
from contextlib import asynccontextmanager
from importlib.resources import files

import pytest

from tests.index.blocks import member
from tests.support.ports import free_port
from tests.support.redis_process import RedisProcess, SentinelProcess
from tests.support.waiting import until
from warmroute_index import sentinel as sentinels
from warmroute_index.errors import IndexUnreachableError
from warmroute_index.members import new_worker_id
from warmroute_index.store import IndexStore
from warmroute_proto.errors import StartError


@asynccontextmanager
async def store_at(url):
    store = IndexStore(url, "test")
    try:
        yield store
    finally:
        await store.close()


async def refusal_of(url):
    with pytest.raises(IndexUnreachableError) as caught:
        await check(url)
    assert "\n" not in str(caught.value)
    assert "hunter2" not in str(caught.value)
    return str(caught.value)


async def check(url):
    async with store_at(url) as store:
        await store.check()


def add_user(redis, *rules):
    """Returns the user's URL."""
    redis.client.execute_command("ACL", "SETUSER", "ann", "reset", "on", ">hunter2", *rules)
    return f"redis://ann:hunter2@127.0.0.1:{redis.port}"


async def test_each_command_that_an_acl_lacks_is_named(redis_server):
    scripts = "".join(file.read_text() for file in (files("warmroute_index") / "lua").iterdir())
    commands = {name.lower() for name in re.findall(r"redis\.p?call\('(\w+)'", scripts)} | {"eval"}
    await check(add_user(redis_server, "~warmroute:*", "+evalsha", *(f"+{command}" for command in commands)))
    for command in commands:
        refusal = await refusal_of(add_user(redis_server, "~*", "+@all", f"-{command}"))
        assert refusal.endswith(f"the ACL of this user lacks +{command}")


@pytest.mark.parametrize("rules", [("~*", "+@all", "-evalsha"), ("~other:*", "+@all"), ("%R~*", "+@all")])
async def test_an_acl_that_stops_every_script_is_told_rules_that_work(redis_server, rules):
    refusal = await refusal_of(add_user(redis_server, *rules))
    await check(add_user(redis_server, *re.search(r"user needs (.*?) \(", refusal)[1].split()))


async def test_an_acl_that_is_narrowed_later_is_named(redis_server):
    async with store_at(add_user(redis_server, "~*", "+@all", "-time")) as store:
        with pytest.raises(IndexUnreachableError, match=r"its ACL is too narrow.*\+time"):
            await store.roster()


async def test_routers_and_workers_check_redis_before_they_start(cluster):
    cluster.redis.url = add_user(cluster.redis, "~*", "+@all", "-hscan")
    for start in (cluster.add_router, lambda: cluster.add_worker("w")):
        with pytest.raises(StartError, match=r"lacks \+hscan"):
            await start()


async def test_cluster_mode_is_refused_whether_or_not_the_node_has_our_keys(tmp_path):
    bus = ("--cluster-port", free_port())
    with RedisProcess("--cluster-enabled", "yes", "--dir", tmp_path, *bus) as node:
        assert "cluster mode" in await refusal_of(node.url)
        node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: "ok" in node.client.execute_command("CLUSTER INFO")["cluster_state"])
        assert "cluster mode" in await refusal_of(node.url)


async def test_a_replica_is_named(redis_server):
    redis_server.client.replicaof("127.0.0.1", free_port())
    assert "it is a replica" in await refusal_of(redis_server.url)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("redis+sentinel://:hunter2@127.0.0.1:1", "lacks the name"),
        ("redis+sentinel://:hunter2@127.0.0.1:1,/index", "host is missing"),
        ("redis+sentinel://:hunter2@127.0.0.1:1/0/index", "not a database's number"),
        ("redis+sentinel://ann:hunter2/index", "the port is not a number"),
        ("redis+sentinel://127.0.0.1:1;127.0.0.1:2/index", "the port is not a number"),
        ("sentinel://:hunter2@127.0.0.1:1/index", "its scheme is not redis+sentinel"),
    ],
)
async def test_a_bad_sentinel_url_is_shown_the_form(url, problem):
    refusal = await refusal_of(url)
    assert "must look like redis+sentinel://HOST:PORT,HOST:PORT/NAME" in refusal
    assert problem in refusal


async def test_sentinels_and_the_primary_have_a_login_each_and_mistakes_are_named(redis_server, tmp_path):
    add_user(redis_server, "~*", "+@all")
    with SentinelProcess(tmp_path, redis_server.port, password="hunter2@+") as sentinel:
        start, login = f"redis+sentinel://ann:hunter2@{sentinel.address}", "sentinel_password=hunter2%40+"
        async with store_at(f"{start}/index/3?{login}") as store:
            await store.join(new_worker_id(), member("w"))
            assert ("ann", "3") in {(client["user"], client["db"]) for client in redis_server.client.client_list()}
        for url, problem in (
            (f"{start}/index", "check ?sentinel_password="),
            (f"{start}/index?sentinel_password=hunter2", "check ?sentinel_password="),
            (f"{start}/other?{login}", "it monitors no Redis named 'other'"),
            (f"redis+sentinel://127.0.0.1:{redis_server.port}/index", "it is no Sentinel"),
            (f"redis://:hunter2%40+@{sentinel.address}", "if it is a Sentinel, write redis+sentinel://"),
        ):
            assert problem in await refusal_of(url)


async def test_sentinels_that_are_dead_or_frozen_are_passed_over(redis_server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sentinels, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(sentinels, "_ANSWER_SECONDS", 0.3)
    with SentinelProcess(tmp_path, redis_server.port) as frozen, SentinelProcess(tmp_path, redis_server.port) as well:
        frozen.pause()
        url = f"redis+sentinel://127.0.0.1:{free_port()},{frozen.address},{well.address}/index"
        async with store_at(url) as store:
            await store.check()
            well.kill()
            await until(lambda: f"keeping Redis at 127.0.0.1:{redis_server.port}" in caplog.text)
            await store.check()
