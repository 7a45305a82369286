"""OpenTelemetry traces: a span for each request, and within it one for each stage.

Attributes outside `ssdserve.` are those that the semantic conventions for gRPC and HTTP require.
"""

import os
import threading
import time
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from ssdserve import __version__
from ssdserve.errors import ErrorCode, grpc_status, http_status
from ssdserve.server.telemetry.logs import LOGGED_ID
from ssdserve.server.telemetry.recorder import STAGES

if TYPE_CHECKING:
    from ssdserve.server.frontend.call import Reply

_SERVERS_FAULTS = {code for code in ErrorCode if http_status(code) >= 500}
_GRPC_ENDS = {"ok": "OK", "cancelled": "CANCELLED"}
_CLOSING_SECONDS = 2
_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


class Tracer:
    """Set up by the standard OTEL_ variables, most of which the SDK reads by itself."""

    def __init__(self) -> None:
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "ssdserve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(","):
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name.strip())))
        self._tracer = self._provider.get_tracer("ssdserve", __version__)

    def begin_grpc(self, method: str, headers: Mapping[str, Any]) -> "RequestSpan | None":
        """None if the request is not sampled. `method` is as in `package.Service/Method`."""
        return self._begin("grpc", headers, {"rpc.system.name": "grpc", "rpc.method": method})

    def begin_http(
        self, scheme: str, path: str, route: str, headers: Mapping[str, Any]
    ) -> "RequestSpan | None":
        facts = {"url.scheme": scheme, "url.path": path[:LOGGED_ID], "http.route": route}
        return self._begin("http", headers, facts | {"http.request.method": "POST"})

    def _begin(
        self, protocol: str, headers: Mapping[str, Any], facts: dict[str, str]
    ) -> "RequestSpan | None":
        caller, attributes = propagate.extract(headers), facts | {"ssdserve.protocol": protocol}
        span = self._tracer.start_span("detect", caller, trace.SpanKind.SERVER, attributes)
        return RequestSpan(self._tracer, span, protocol) if span.is_recording() else None

    def close(self) -> None:
        """Sends what is left, unless the collector keeps us waiting."""
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        sending.join(_CLOSING_SECONDS)


class RequestSpan:
    def __init__(self, tracer: trace.Tracer, span: trace.Span, protocol: str) -> None:
        self.http_status: int | None = None  # of a reply; a refusal's follows from its code
        self._protocol = protocol
        self._tracer = tracer
        self._span = span
        self._began = time.time_ns()

    def end(self, code: str, model: str, request_id: str, reply: "Reply | None" = None) -> None:
        span, now = self._span, time.time_ns()
        facts: dict[str, str | int] = {
            "ssdserve.code": str(code),
            "ssdserve.model": model,
            "ssdserve.request_id": request_id[:LOGGED_ID],
            "ssdserve.images": len(reply.results) if reply else 0,
            "ssdserve.failed_images": len(reply.results.errors) if reply else 0,
        }
        if self._protocol == "grpc":
            facts["rpc.status_code"] = _GRPC_ENDS.get(code) or grpc_status(ErrorCode(code))
        elif code != "cancelled":  # a caller that has hung up gets no status
            facts["http.response.status_code"] = self.http_status or http_status(ErrorCode(code))
        span.set_attributes({name: value for name, value in facts.items() if value})
        if code in _SERVERS_FAULTS:
            span.set_attribute("error.type", str(code))
            span.set_status(trace.StatusCode.ERROR)
        if reply is not None:
            # Only their lengths are known, so the stages are laid end to end.
            within = trace.set_span_in_context(span)
            at = max(now - int(reply.timing.total * 1e9), self._began)
            for stage in STAGES[:-1]:
                length = min(int(getattr(reply.timing, stage) * 1e9), now - self._began)
                start = min(at, now - length)  # those of a request's images can overlap
                self._tracer.start_span(stage, within, start_time=start).end(at := start + length)
        span.end(now)


def _exporter(name: str) -> Any:
    if name == "otlp":
        variables = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
        protocol = next(filter(None, map(os.environ.get, variables)), "http/protobuf")
        if protocol not in _OTLP:
            raise ValueError(f"the OTLP protocol is {protocol!r}; use {' or '.join(_OTLP)}")
        name = _OTLP[protocol]
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry.load()()
    raise ImportError(f"the exporter {name} is not installed")
