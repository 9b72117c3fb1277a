"""`warmroute usage`, from logs as routers write them and as people keep them."""

import codecs
import csv
import gzip
import io
import json
from collections import Counter
from decimal import Decimal

import aiohttp
import pytest
from click.testing import CliRunner

from tests.support.chat import write_chat_model
from tests.support.cluster import GREEDY, prompt
from tests.support.commands import WARMROUTE, Command
from tests.support.observing import read_records
from warmroute import AsyncClient
from warmroute.cli import main
from warmroute_router.tenants import ApiKey

RELEASED = {
    "time": "2026-12-25T14:50:19.313Z",
    "id": "order-1041",
    "route": "/v1/completions",
    "key_name": "alice",
    "model": "chat",
    "outcome": "ok",
    "prompt_tokens": 271,
    "cached_tokens": 256,
    "completion_tokens": 6,
    "is_estimate": False,
    "seconds": 0.74905,
    "first_token_seconds": 0.222459,
    "failovers": 0,
    "prompts": [{"prompt_tokens": 271, "cached_tokens": 256, "predicted_cached_tokens": 256, "worker": "worker-0"}],
    "placed_by_messages": False,
}


def line(**fields):
    return json.dumps(RELEASED | fields).encode() + b"\n"


THREE = line() * 3
MESSAGE = {"time": RELEASED["time"], "level": "ERROR", "logger": "warmroute", "message": "something"}


@pytest.fixture
def run(tmp_path):
    config = tmp_path / "warmroute.yaml"
    config.write_text("models: {chat: {prices: {input: 0.20, cached_input: 0.02, output: 0.60}}}")

    def run(contents, *flags):
        paths = [tmp_path / f"log-{number}" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return CliRunner().invoke(main, ["usage", *map(str, paths), f"--config={config}", *flags])

    return run


def bill(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout, parse_float=Decimal)


async def test_the_bill_of_a_mixed_run_is_the_sum_of_its_replies(cluster, tmp_path, run):
    log, model = tmp_path / "usage.jsonl", tmp_path / "model"
    write_chat_model(model)
    await cluster.add_worker("w", model=str(model))
    keys = (ApiKey.parse("alice=alice"), ApiKey.parse("bob=bob"))
    router = await cluster.add_router(model=str(model), usage_log=str(log), api_keys=keys)
    chat = {"messages": [{"role": "user", "content": "Where is the ferry? " * 5}], "max_tokens": 3}
    calls = [
        ("chat/completions", chat),
        ("chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}, "n": 2}),
        ("completions", {"prompt": ["a" * 40, "a" * 70], "max_tokens": 2}),
        ("completions", {"prompt": "refused", "max_tokens": -1}),
    ]
    told = {"alice": Counter(), "bob": Counter()}

    def note(key, prompt_tokens, cached_tokens, completion_tokens):
        told[key].update(requests=1, prompt_tokens=prompt_tokens)
        told[key].update(cached_tokens=cached_tokens, completion_tokens=completion_tokens)

    for key in ("alice", "bob", "alice"):
        for path, fields in calls:
            url = f"{router.running.http_url}/v1/{path}"
            async with aiohttp.request(
                "POST", url, json=fields | {"model": "toy"}, headers={"x-api-key": key}
            ) as reply:
                last = (await reply.text()).removesuffix("data: [DONE]\n\n").rpartition("data: ")[2]
            if usage := json.loads(last).get("usage"):
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                note(key, usage["prompt_tokens"], cached, usage["completion_tokens"])
        async with AsyncClient(router.running.grpc_address, api_key=key) as client:
            usage = (await client.generate(prompt(1, 2)[:1] * 50, max_tokens=4, **GREEDY)).usage
            note(key, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    await read_records(log, 15)
    rows = bill(run([log.read_bytes()], "--json"))["rows"]
    assert {row["key_name"]: {name: row[name] for name in told["bob"]} for row in rows} == told
    assert told["alice"]["cached_tokens"] > told["bob"]["cached_tokens"] > 0


def test_amounts_are_exact_and_estimates_and_unknown_counts_stand_apart(run):
    log = line(outcome="cancelled", is_estimate=True) + line(cached_tokens=None) + line(prompt_tokens=10**30 + 256)
    log += line(outcome="error") + line(outcome="unauthenticated", key_name=None, model=None) + line(model="free")
    result = run([log], "--json")
    chat, free = bill(result)["rows"]
    assert chat == {
        "key_name": "alice",
        "model": "chat",
        "requests": 3,
        "prompt_tokens": 10**30 + 798,
        "cached_tokens": 512,
        "completion_tokens": 18,
        "cost": Decimal("200000000000000000000000.00007824"),
        "saved": Decimal("0.00009216"),
        "unknown_cached_requests": 1,
        "estimated_requests": 1,
        "estimated_prompt_tokens": 271,
        "estimated_cached_tokens": 256,
        "estimated_completion_tokens": 6,
        "estimated_cost": Decimal("0.00001172"),
    }
    assert (free["cost"], result.stderr) == (None, "--config has no prices for 'free'\n")


def test_the_table_has_a_total_and_then_the_estimates(run):
    shown = run([THREE + line(key_name="bob", is_estimate=True)]).stdout
    assert [row.split() for row in shown.splitlines() if row[:1].islower()][1:] == [
        ["alice", "chat", "3", "813", "768", "18", "0.00003516", "0.00013824"],
        ["bob", "chat", "1", "271", "256", "6", "0.00001172", "0.00004608"],
        ["total", "4", "1,084", "1,024", "24", "0.00004688", "0.00018432"],
        ["key", "model", "requests", "prompt", "tokens", "of", "them", "cached", "completion", "tokens", "cost"],
        ["bob", "chat", "1", "271", "256", "6", "0.00001172"],
    ]


def test_months_are_in_utc(run):
    times = (
        "2026-11-30T23:59:59.999Z",
        "2026-12-01T00:00:00.000Z",
        "2027-01-01T00:30:00+01:00",
        "2025-12-05T00:00:00Z",
    )
    log = b"".join(line(time=time) for time in times)

    def months(flag):
        return [(row["month"], row["requests"]) for row in bill(run([log], "--json", flag))["rows"]]

    assert months("--month=2026-12") == [("2026-12", 2)]
    assert months("--by-month") == [("2025-12", 1), ("2026-11", 1), ("2026-12", 2)]
    assert "such as 2026-12" in run([log], "--month=12/26").stderr


@pytest.mark.parametrize(
    ("contents", "skipped"),
    [
        ([line(), gzip.compress(line()) * 2, b""], 0),
        ([codecs.BOM_UTF8 + THREE.replace(b"\n", b"\r\n\r\n")], 0),
        ([(codecs.BOM_UTF8 + line().rstrip()) * 3], 0),  # Three files, joined.
        ([THREE.replace(b"\n", b"\r")], 0),
        ([(b"[pod/router-1/router] 2026-12-25T14:50:19Z " + line()) * 3], 0),
        ([line(prompt_tokens=271.0, unheard_of=1) * 3], 0),
        ([line()[:90] + THREE + line()[:200]], 2),  # The release wrote on after a torn record.
        ([b"Serving chat.\n\xff\n" + line(cached_tokens=999) + line(prompt_tokens=-1) + line(outcome="OK") + THREE], 5),
        ([line() * 2, json.dumps(MESSAGE | {"record": RELEASED}).encode(), json.dumps(MESSAGE).encode()], 1),
    ],
)
def test_logs_as_people_keep_them_give_the_same_bill(run, contents, skipped):
    result = run(contents, "--json")
    assert bill(result) == bill(run([THREE], "--json")) | {"skipped_lines": skipped}
    assert ("skipped" in result.stderr) == bool(skipped)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (THREE.decode().encode("utf-16"), "UTF-8"),
        (json.dumps([RELEASED], indent=2).encode(), "one JSON record on each line"),
        (json.dumps([RELEASED] * 3).encode(), "one JSON record on each line"),
        (gzip.compress(THREE)[:-12], "ended before"),
        (b"x" * 2**24, "16 MiB"),
    ],
    ids=["utf-16", "indented", "array", "cut-gzip", "endless"],
)
def test_a_log_that_cannot_be_read_gives_no_bill(run, content, cause):
    result = run([THREE, content], "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "log-1" in result.stderr
    assert cause in result.stderr


def test_a_log_is_not_billed_twice_or_missed(run, tmp_path):
    assert "billed twice" in run([THREE], f"{tmp_path}/./log-0").stderr
    assert "absent: No such file" in run([THREE], f"{tmp_path}/absent").stderr


def test_standard_input_may_be_gzipped(tmp_path):
    (tmp_path / "log").write_bytes(gzip.compress(THREE))
    with Command(program=["sh", "-c", 'cat "$1" | "$0" usage - --json', WARMROUTE, tmp_path / "log"]) as command:
        assert command.wait() == 0
        assert json.loads(command.stdout)["rows"][0]["requests"] == 3


def test_no_cell_of_the_csv_is_a_formula(run):
    names = {"=1+1": "'=1+1", " @A1": "' @A1", "-2": "'-2", "a;+1": "a;'+1", "\t=1": "\\t=1", 'a-b,"é"': 'a-b,"é"'}
    shown = run([b"".join(line(model=name) for name in [*names, "chat"])], "--csv").stdout
    costs = {row["model"]: row["cost"] for row in csv.DictReader(io.StringIO(shown))}
    assert costs == dict.fromkeys(names.values(), "") | {"chat": "0.00001172"}
