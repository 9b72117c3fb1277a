"""The config file, as people write and save it."""

import asyncio
from decimal import Decimal
from functools import partial

import pytest

from warmroute_host import following
from warmroute_host.following import Follower
from warmroute_host.settings import ModelEntry, Prices, Role, ServerEntry, Settings, TenantEntry, read_settings
from warmroute_proto.errors import StartError

TEXT = """\
servers:
  - http://127.0.0.1:8001
  - dns+http://localhost:8000
  - {url: "http://127.0.0.1:8009", role: prefill}
  - {url: "http://127.0.0.1:8002", p2p_port: 7777}   # café
models:
  chat:
    aliases: ["claude-*"]
    tokenizer: some/name
    prices: {input: 0.20, cached_input: 0.02, output: 0.60}
tenants:
  search: {requests_per_minute: 600, tokens_per_minute: 200000, weight: 2, models: [chat], best_priority: 0}
  ops: {admin: true}
"""
SETTINGS = Settings(
    servers=(
        ServerEntry("http://127.0.0.1:8001"),
        ServerEntry("dns+http://localhost:8000"),
        ServerEntry("http://127.0.0.1:8009", Role.PREFILL),
        ServerEntry("http://127.0.0.1:8002", p2p_port=7777),
    ),
    models={"chat": ModelEntry(("claude-*",), "some/name", Prices(Decimal("0.2"), Decimal("0.6"), Decimal("0.02")))},
    tenants={
        "search": TenantEntry(600, 200_000, weight=2, models=("chat",), best_priority=0),
        "ops": TenantEntry(admin=True),
    },
)


def read(tmp_path, content):
    path = tmp_path / "warmroute.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings(str(path))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "---\n" + TEXT.replace("\n", "  \n\n"),
        TEXT.replace("200000", "200_000").replace("600", '"0600"').replace("true", "Yes"),
        TEXT.replace("200000", "2e5").replace("prefill", "Prefill").replace("0.20", ".2"),
        TEXT.replace(":8001", ":8001/v1/").replace("- http", "- HTTP"),
        TEXT.replace('["claude-*"]', "claude-*").replace("[chat]", "chat"),
        TEXT.replace("{admin: true}", "{<<: {admin: false, concurrency: }, admin: true}"),
    ],
)
def test_a_file_gives_the_same_settings_however_it_is_typed_or_saved(tmp_path, content):
    assert read(tmp_path, content) == SETTINGS


def test_a_name_stays_as_it_is_written(tmp_path):
    settings = read(tmp_path, "models:\n  no:\n  3.10: {aliases: [1_0, on]}\nservers:\n")
    assert settings == Settings(models={"no": ModelEntry(), "3.10": ModelEntry(("1_0", "on"))})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("servers:", "server:", "line 1: there is no field 'server'; did you mean servers?"),
        ("http://127.0.0.1:8001", "gpu-1:8001", "line 2: servers[0]: 'gpu-1:8001' is not a URL"),
        ("127.0.0.1:8002", "127.0.0.1:8001", "line 5: servers[3]: http://127.0.0.1:8001 is given twice"),
        ("7777", "77777", "line 5: servers[3].p2p_port: it must be <= 65535, not 77777"),
        ("p2p_port: 7777", "events: 5557", "line 5: servers[3].events: '5557' is not an endpoint"),
        ("prefill", "decode", "line 4: servers[2].role: 'decode' is not one of both, prefill"),
        ('["claude-*"]', "[*-mini]", "line 8: found undefined alias '-mini'; put quotes around a name"),
        ("0.02", "$0.02", "line 10: models.chat.prices.cached_input: '$0.02' is not a number such as 0.25"),
        ("0.60", "-1", "line 10: models.chat.prices.output: a price cannot be negative"),
        ("input: 0.20, ", "", "line 10: models.chat.prices: it needs input"),
        ("{input: 0.20, cached_input: 0.02, output: 0.60}", "0.2", "line 10: models.chat.prices: it must be a mapping"),
        ("200000", "200,000", "line 12: tenants.search: there is no field '000'"),
        ("200000", "200.000", "tokens_per_minute: '200.000' may mean 200 or 200000; write it without the dot"),
        ("600", "1.5", "line 12: tenants.search.requests_per_minute: '1.5' is not a whole number"),
        ("  ops:", "  search:", "line 13: tenants: 'search' is given twice"),
        ("  ops:", "\tops:", "line 13: YAML allows no tab here; use spaces"),
        ("tenants:", "  other: {aliases: [chat]}\ntenants:", "line 11: models.other.aliases[0]: 'chat' already names"),
        (TEXT, " \n", "is empty"),
        (TEXT, "# servers:\n", "is empty"),
        ('["claude-*"]', "claude-*, gpt-4o", "line 8: models.chat.aliases: write a list in brackets"),
        ('"claude-*"', "\u201cclaude-*\u201d", "has curly quotes"),
        ("    tokenizer", "\xa0\xa0\xa0\xa0tokenizer", "the file has no-break spaces"),
        (TEXT, "- " * 2000, "nested too deeply"),
    ],
)
def test_a_bad_file_is_refused_by_line_and_field(tmp_path, old, new, message):
    with pytest.raises(StartError) as caught:
        read(tmp_path, TEXT.replace(old, new))
    assert message in str(caught.value)
    assert "warmroute.yaml" in str(caught.value)


def test_a_file_in_another_encoding_is_refused(tmp_path):
    with pytest.raises(StartError, match="not UTF-8"):
        read(tmp_path, TEXT.encode("cp1252"))


async def test_only_a_good_version_that_holds_still_is_taken_up(monkeypatch, caplog):
    monkeypatch.setattr(following, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(following, "_SETTLE_SECONDS", 0.001)
    readings = iter(["old", "half", "new", *["bad"] * 5, "new", "new"])

    def read_next():
        if (text := next(readings)) == "bad":
            raise StartError("line 3 is bad")
        return text

    assert await anext(Follower().changes(read_next, "old")) == "new"
    assert next(readings, None) is None
    assert caplog.messages == ["keeping the last good version: line 3 is bad"]


async def test_a_wish_to_read_again_does_not_wait_for_the_poll(monkeypatch):
    monkeypatch.setattr(following, "_POLL_SECONDS", 3600)
    follower = Follower()
    change = asyncio.ensure_future(anext(follower.changes(partial(str, "new"), "old")))
    await asyncio.sleep(0)
    follower.read_again()
    assert await change == "new"
