"""/v1/completions and what all routes share, on simulated workers."""

import asyncio
import json
from dataclasses import replace

import openai
import pytest
from msgspec import structs

from tests.support.cluster import prompt
from tests.support.engines import fail_next_step
from tests.support.models import byte_tokenizer, write_description
from tests.support.openai_calls import cached, complete
from tests.support.vllm import add_vllm
from tests.support.waiting import until
from warmroute_proto.link.jobs import Count
from warmroute_router.front import exchange as asgi

BOTH_WAYS = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
ENDLESS = {"model": "toy", "max_tokens": 10**6, "extra_body": {"ignore_eos": True}}


async def post(cluster, path, body):
    """A bare connection. Returns its reader and writer. A number stands for a body that is announced and not sent."""
    length, body = (body, b"") if isinstance(body, int) else (len(body), body)
    host, port = cluster.routers[0].running.http_url.removeprefix("http://").split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n".encode() + body
    )
    return reader, writer


async def test_every_form_of_prompt_and_the_order_of_choices(cluster, connect):
    grpc_client = await cluster.start(2)
    for given, lengths in (("abc", [3]), (["abc", "de"], [3, 2]), ([5, 6], [2]), ([[5, 6], [7]], [2, 1])):
        reply = await connect().completions.create(model="alias", prompt=given, n=2, seed=1)
        expected = await grpc_client.generate(given, n=2, seed=1, max_tokens=16)
        assert [(c.index, c.text) for c in reply.choices] == [(c.index, c.text) for c in expected.choices]
        assert [p["prompt_tokens"] for p in reply.usage.prompts] == lengths
        assert (reply.object, reply.model, reply.usage.completion_tokens) == (
            "text_completion",
            "alias",
            32 * len(lengths),
        )


@BOTH_WAYS
async def test_echo_puts_the_prompt_first_and_may_generate_nothing(cluster, connect, streamed):
    await cluster.start(1)
    options = {"streamed": streamed, "temperature": 0}
    (plain,), _ = await complete(connect(), "abc", **options)
    (echoed,), _ = await complete(connect(), "abc", echo=True, **options)
    assert echoed["text"] == "abc" + plain["text"]
    (alone,), usage = await complete(connect(), [300, 301], echo=True, max_tokens=0, **options)
    assert (alone["text"], alone["finish_reason"], usage.completion_tokens) == (" w42 w43", "length", 0)


@BOTH_WAYS
async def test_caching_off_gives_zero(cluster, connect, streamed):
    await cluster.start(2, prefix_caching=False)
    for _ in range(2):
        assert cached((await complete(connect(), [prompt(0, 180), prompt(1, 260)], streamed=streamed))[1]) == 0


@BOTH_WAYS
async def test_an_unknown_count_leaves_the_details_out(cluster, connect, streamed):
    def never_knows(core):
        take_progress = core.take_progress

        def rewritten():
            progress = take_progress()
            unknown = [
                item._replace(update=structs.replace(item.update, count=Count(None))) for item in progress.outgoing
            ]
            return replace(progress, outgoing=unknown)

        core.take_progress = rewritten

    await cluster.add_worker("vague", adjust=never_knows)
    await cluster.start(1)
    _, usage = await complete(connect(), [prompt(0, 180), prompt(1, 260)], streamed=streamed)
    assert "prompt_tokens_details" not in usage.to_dict()
    assert {p["worker"]: p["cached_tokens"] for p in usage.prompts} == {"vague": None, "worker-0": 0}


async def test_only_cache_salt_is_a_salt(cluster, connect):
    await cluster.start(1)
    extras = [
        {},
        {"user": "a"},
        {"prompt_cache_key": "a"},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"cache_salt": "a"},
    ]
    usages = [(await complete(connect(), prompt(0, 40), streamed=False, extra_body=extra))[1] for extra in extras]
    assert [cached(usage) for usage in usages] == [0, 32, 32, 0, 0, 32]


async def test_nulls_harmless_fields_and_neutral_values_are_accepted(cluster, connect):
    await cluster.start(1)
    nulls = dict.fromkeys(["stop", "n", "echo", "logprobs", "logit_bias", "stream", "stream_options", "suffix", "seed"])
    neutral = {"best_of": 1, "min_p": 0.0, "metadata": {"a": 1}, "never_heard_of": [], "max_tokens": 3}
    reply = await connect().completions.create(
        model="toy", prompt="a", extra_body={**nulls, **neutral, "ignore_eos": True, "min_tokens": 3}
    )
    assert reply.usage.completion_tokens == 3


@BOTH_WAYS
async def test_errors_have_openais_shape_and_name_the_field(cluster, connect, streamed):
    await cluster.start(1)
    client = connect()
    for fields, param in [
        ({"prompt": ""}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [True]}, "prompt"),
        ({"prompt": ["ok", [2**70]]}, "prompt[1][0]"),
        ({"prompt": ["ok", ""]}, "prompt[1]"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"seed": 2**63}, "seed"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"logit_bias": {"9999": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"score_from": 1}, "score_from"),
        ({"score_from": 9, "echo": True, "logprobs": 0}, "score_from"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"min_tokens": 3}, "min_tokens"),
        ({"logprobs": 1}, "logprobs"),  # Simulated workers have neither these nor grammars.
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ]:
        with pytest.raises(openai.BadRequestError) as caught:
            await complete(client, "ok", streamed=streamed, extra_body=fields)
        assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
        assert caught.value.body["message"].startswith(f"{param}: ")

    for error, options, code in (
        (openai.NotFoundError, {"prompt": "ok", "model": "gpt-9"}, "model_not_found"),
        (openai.BadRequestError, {"prompt": [5] * 40_000}, "context_length_exceeded"),
    ):
        with pytest.raises(error) as caught:
            await complete(client, streamed=streamed, **options)
        assert caught.value.code == code
    assert cluster.workers["worker-0"].gate.steps == 0

    await cluster.workers.pop("worker-0").stop()
    await until(lambda: not cluster.routers[0].workers)
    with pytest.raises(openai.InternalServerError, match=r"503.*no worker"):
        await complete(client, "ok", streamed=streamed)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[1]", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": ' + b"[" * 100_000, 400),
        (b'{"prompt": "a", "temperature": 1' + b"0" * 400 + b"}", 400),
        (b'\xef\xbb\xbf{"prompt": "a", "top_k": 99999999999999, "max_tokens": 1}\r\n', 200),
        (64 * 2**20 + 1, 413),
    ],
    ids=["empty", "array", "not UTF-8", "surrogate", "deep", "huge number", "BOM", "too large"],
)
async def test_odd_bodies(cluster, body, status):
    await cluster.start(1)
    reader, writer = await post(cluster, "/v1/completions", body)
    head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert int(head.split()[1]) == status
    assert ("error" in json.loads(reply)) == (status != 200)


async def test_an_error_in_mid_stream_is_an_error_event(cluster, connect):
    await cluster.start(1)
    stream = await connect().completions.create(prompt="a", stream=True, **ENDLESS)
    await anext(stream)
    fail_next_step(cluster.workers["worker-0"].core)
    with pytest.raises(openai.APIError, match="the engine failed") as caught:
        _ = [chunk async for chunk in stream]
    assert caught.value.type == "server_error"


@BOTH_WAYS
async def test_a_client_that_disconnects_frees_its_worker(cluster, streamed):
    await cluster.start(1)
    body = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "stream": streamed}
    _, writer = await post(cluster, "/v1/completions", json.dumps(body).encode())
    await until(lambda: cluster.workers["worker-0"].gate.steps)
    writer.close()
    await cluster.until_idle()
    assert cluster.workers["worker-0"].gate.steps < 20_000


async def test_comments_keep_a_silent_stream_open(cluster, monkeypatch):
    assert asgi.KEEP_ALIVE_SECONDS < 60 / 2
    monkeypatch.setattr(asgi, "KEEP_ALIVE_SECONDS", 0.01)
    await cluster.start(1)
    cluster.workers["worker-0"].gate.close()
    reader, writer = await post(cluster, "/v1/completions", b'{"prompt": "a", "stream": true, "temperature": 0}')
    for _ in range(5):
        assert b"data:" not in await reader.readuntil(b": keep-alive\n\n")
    cluster.workers["worker-0"].gate.open()
    assert b'"finish_reason":"length"' in await reader.readuntil(b"data: [DONE]\n\n")
    writer.close()


async def test_500_prompts_of_2048_ids_queue_and_complete(cluster, connect):
    grpc_client = await cluster.start(2, cache_tokens=8192)
    prompts = [prompt(label, 2048) for label in range(500)]
    # Typed arguments would keep the package itself busy for a long time.
    reply = await connect().completions.create(model="toy", prompt="", max_tokens=2, extra_body={"prompt": prompts})
    generation = await grpc_client.generate(prompts, max_tokens=2)
    for result in (reply, generation):
        assert [choice.index for choice in result.choices] == list(range(500))
        assert result.usage.prompt_tokens == 500 * 2048
    await cluster.until_idle()


async def test_whole_numbers_may_be_written_as_floats(cluster, connect, chat_tokenizer):
    await cluster.start(1)
    client = connect()
    whole, floats = {"max_tokens": 3, "seed": 42}, {"max_tokens": 3.0, "seed": 42.0}
    messages = [{"role": "user", "content": "hi"}]
    for path, fields, output in [
        ("completions", {"prompt": [5.0, 6]}, "choices"),
        ("chat/completions", {"messages": messages}, "choices"),
        ("messages", {"messages": messages}, "content"),
    ]:
        replies = [await client.post(path, cast_to=object, body=fields | numbers) for numbers in (whole, floats)]
        assert replies[0][output] == replies[1][output]
    reply = await client.responses.create(model="toy", input="hi", max_output_tokens=3.0)
    assert reply.usage.output_tokens == 3
    with pytest.raises(openai.BadRequestError, match="max_tokens"):
        await client.completions.create(model="toy", prompt="a", max_tokens=3.5)


async def test_a_stream_has_running_usage_on_request(cluster, connect, chat_tokenizer):
    await cluster.start(1)
    client = connect()
    running = {"include_usage": True, "continuous_usage_stats": True}
    options = {"model": "toy", "max_tokens": 5, "temperature": 0, "stream": True, "stream_options": running}
    for stream in (
        await client.completions.create(prompt="abc", **options),
        await client.chat.completions.create(messages=[{"role": "user", "content": "hi"}], **options),
    ):
        *running, last = [chunk.usage async for chunk in stream if chunk.usage]
        counts = [usage.completion_tokens for usage in running]
        assert (counts == sorted(counts), counts[-1], last.completion_tokens) == (True, 5, 5)
        assert {usage.prompt_tokens for usage in running} == {last.prompt_tokens}


@pytest.mark.parametrize("kind", ["own", "vllm"])
async def test_a_reply_ends_at_the_tokenizers_eos_token_though_the_configs_name_another(cluster, tmp_path, kind):
    cluster.model = write_description(tmp_path, vocab_size=258, tokenizer=byte_tokenizer(), eos_token_id=0)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    await (add_vllm(cluster, "w") if kind == "vllm" else cluster.add_worker("w"))
    client = (await cluster.add_router()).client
    choices = (await client.generate("hi", n=8, seed=0, max_tokens=2000)).choices
    assert {choice.token_ids[-1] for choice in choices} == {0, 1}
    assert not {0, 1} & {token for choice in choices for token in choice.token_ids[:-1]}
