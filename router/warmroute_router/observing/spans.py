"""Exports a span for each request, as OpenTelemetry's standard variables say. It holds no text of prompts or replies.

The span is made once the request is over, so nothing on its way waits for this. The SDK is loaded only if it is used.
"""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from warmroute_host.background import in_background
from warmroute_proto.errors import StartError, one_line, quote
from warmroute_router.observing.records import Outcome
from warmroute_router.observing.trace import Trace, as_text

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_NANOSECONDS = 10**9
_LISTED_PROMPTS = 16
_CLOSE_SECONDS = 2.0
_FAILURES = (Outcome.ERROR, Outcome.UNAVAILABLE)


def _setting(*names: str) -> str:
    """The first that is set, of variables whose names start with OTEL_."""
    return next(filter(None, (os.environ.get(f"OTEL_{name}", "").strip().lower() for name in names)), "")


def open_spans() -> "Spans | None":
    """None unless the variables ask for traces. Raises StartError."""
    has_endpoint = _setting("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    kind = _setting("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if kind == "none" or _setting("SDK_DISABLED") == "true":
        return None
    try:
        return Spans(_open_exporter(kind))
    except (ValueError, OSError, RuntimeError) as error:
        raise StartError(f"cannot export traces as the OTEL_* variables say: {one_line(error)}") from None


def _open_exporter(kind: str) -> "SpanExporter":
    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if kind != "otlp":
        raise StartError(f"OTEL_TRACES_EXPORTER must be otlp, console or none, not {quote(kind)}")
    protocol = _setting("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol != "http/protobuf":
        raise StartError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, not {quote(protocol)}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class Spans:
    def __init__(self, exporter: "SpanExporter") -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "warmroute"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("warmroute")
        self._propagator = propagate.get_global_textmap()
        self._parent_headers = {form for name in self._propagator.fields for form in (name, name.encode())}
        self._kind = trace.SpanKind.SERVER
        self._failed = trace.Status(trace.StatusCode.ERROR)

    def export(self, trace: Trace, headers: Iterable[tuple[str | bytes, str | bytes]]) -> None:
        """`trace` is closed. The headers may name the caller's span."""
        carrier = {as_text(name): as_text(value) for name, value in headers if name in self._parent_headers}
        parent = self._propagator.extract(carrier) if carrier else None
        started_at = round((trace.ended_at - trace.seconds) * _NANOSECONDS)
        span = self._tracer.start_span(trace.route, parent, self._kind, start_time=started_at)
        if not span.is_recording():
            return
        span.set_attributes({name: value for name, value in _attributes_of(trace).items() if value is not None})
        if trace.outcome in _FAILURES:
            span.set_status(self._failed)
        span.end(round(trace.ended_at * _NANOSECONDS))

    async def aclose(self) -> None:
        """Sends what is left, unless the collector is slow."""
        with suppress(TimeoutError):
            await asyncio.wait_for(in_background(self._provider.shutdown), _CLOSE_SECONDS)


def _attributes_of(trace: Trace) -> Mapping[str, str | float | list[str] | None]:
    usage = trace.usage
    misses = [miss.reason.value for miss in trace.misses[:_LISTED_PROMPTS] if miss]
    return {
        "gen_ai.request.model": trace.model,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "warmroute.request_id": trace.id,
        "warmroute.key_name": (trace.tenant.name or None) if trace.tenant else None,
        "warmroute.outcome": (trace.outcome or Outcome.CANCELLED).value,
        "warmroute.wait_seconds": trace.wait_seconds,
        "warmroute.first_token_seconds": trace.first_token_seconds,
        "warmroute.workers": list(dict.fromkeys([used.worker for used in usage.prompts[:_LISTED_PROMPTS]])) or None,
        "warmroute.predicted_cached_tokens": sum([used.predicted_cached_tokens for used in usage.prompts]),
        "warmroute.miss_reason": misses[0] if misses else None,
        "warmroute.failovers": trace.failovers or None,
    }
