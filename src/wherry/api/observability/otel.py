"""Sends traces to an OpenTelemetry collector. It needs the `otel` extra."""

from collections.abc import Mapping

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context

from wherry.api.observability.trace import HttpTrace
from wherry.protocol.phases import Phase
from wherry.version import VERSION


class SpanSender:
    """Spans are made once a request has ended, and are sent by a thread of the library's."""

    def __init__(self) -> None:
        ours = Resource.create({"service.name": "wherry", "service.version": VERSION})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("wherry", VERSION)

    def send(self, trace: HttpTrace, headers: Mapping[str, str]) -> None:
        attributes: dict[str, str | int] = {
            "http.request.method": trace.method,
            "http.response.status_code": trace.status,
            "url.path": trace.path,
            "gen_ai.request.model": trace.model,
            "gen_ai.usage.input_tokens": trace.counts["prompt_tokens"],
            "gen_ai.usage.output_tokens": trace.counts["output_tokens"],
            "wherry.request_id": trace.id,
        }
        name, start = f"{trace.method} {trace.path}", trace.arrived
        span = self._tracer.start_span(
            name, extract(headers), SpanKind.SERVER, attributes, start_time=start
        )
        if trace.status >= 500:
            span.set_status(StatusCode.ERROR)
        self._send_phases(trace.phases, set_span_in_context(span), start)
        span.end(start + trace.duration)

    def close(self) -> None:
        self._provider.shutdown()

    def _send_phases(self, phases: list[Phase], parent: Context, start: int) -> None:
        for phase in phases:
            facts = {f"wherry.{k}": v for k, v in phase.facts.items() if isinstance(v, int)}
            span = self._tracer.start_span(phase.name, parent, attributes=facts, start_time=start)
            self._send_phases(phase.children, set_span_in_context(span), start)
            start += phase.duration
            span.end(start)
