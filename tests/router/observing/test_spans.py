"""Spans, as a collector receives them."""

import os
import subprocess
import sys

import grpc
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc import add_TraceServiceServicer_to_server

from tests.support.cluster import prompt
from tests.support.tenants import ask, complete, with_tenants
from warmroute_proto.errors import StartError
from warmroute_router.observing.spans import open_spans

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector:
    def __init__(self):
        self.batches = []

    async def Export(self, request, _context):
        self.batches += request.resource_spans
        return otlp.ExportTraceServiceResponse()

    async def handle(self, request):
        await self.Export(otlp.ExportTraceServiceRequest.FromString(await request.read()), None)
        return web.Response()


@pytest.fixture(params=["http/protobuf", "grpc"])
async def collector(request, monkeypatch):
    collector = Collector()
    server = grpc.aio.server()
    add_TraceServiceServicer_to_server(collector, server)
    grpc_port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with RawTestServer(collector.handle, host="127.0.0.1") as http:
        port = grpc_port if request.param == "grpc" else http.port
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
        yield collector
    await server.stop(None)


def attributes_of(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


async def test_each_sampled_request_is_a_span_under_its_callers(cluster, collector):
    await cluster.add_worker("w")
    router = await cluster.add_router(**with_tenants())
    body = {"prompt": prompt(0, 65), "max_tokens": 1}
    await complete(router, prompt(0, 65))
    warm = await ask(router, "/v1/completions", body, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-01")
    await ask(router, "/v1/completions", body, traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00")
    await ask(router, "/status")
    await router.stop()
    assert attributes_of(collector.batches[0].resource)["service.name"] == "warmroute"
    first, second = [span for batch in collector.batches for scope in batch.scope_spans for span in scope.spans]
    assert (second.name, second.trace_id.hex(), second.parent_span_id.hex()) == ("/v1/completions", TRACE_ID, PARENT_ID)
    assert attributes_of(first)["warmroute.miss_reason"] == "new"
    told = attributes_of(second)
    assert [each.string_value for each in told["warmroute.workers"].values] == ["w"]
    assert (told["warmroute.request_id"], told["warmroute.key_name"]) == (warm.id, "ann")
    assert (told["gen_ai.usage.input_tokens"], told["gen_ai.usage.cache_read.input_tokens"]) == (65, 64)
    seconds = (second.end_time_unix_nano - second.start_time_unix_nano) / 1e9
    assert 0 < told["warmroute.wait_seconds"] < told["warmroute.first_token_seconds"] < seconds


def test_without_the_variables_nothing_of_tracing_is_even_loaded():
    code = (
        "import sys, warmroute_router.server as server; "
        "assert server.open_spans() is None and 'opentelemetry.sdk.trace' not in sys.modules"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


@pytest.mark.parametrize(("name", "value"), [("OTEL_SDK_DISABLED", "TRUE "), ("OTEL_TRACES_EXPORTER", "none")])
def test_the_standard_switches_turn_spans_off(monkeypatch, name, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv(name, value)
    assert open_spans() is None


@pytest.mark.parametrize(
    ("name", "value"), [("OTEL_TRACES_EXPORTER", "zipkin"), ("OTEL_EXPORTER_OTLP_PROTOCOL", "udp")]
)
def test_an_exporter_that_we_lack_is_named(monkeypatch, name, value):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:0")
    monkeypatch.setenv(name, value)
    with pytest.raises(StartError, match=f"{name} must be .*, not '{value}'"):
        open_spans()
