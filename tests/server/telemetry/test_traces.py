"""Spans, as an OTLP collector receives them."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests

from ssdserve.client.connection import Security
from ssdserve.proto.detector_pb2_grpc import DetectorStub
from ssdserve.scripts.local_server import local_server
from ssdserve.server.telemetry.start_tracer import start_tracer
from tests.server.rig import CPU, JPEG, request

pytest.importorskip("opentelemetry.exporter.otlp.proto.http")
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

PARENT = "00f067aa0ba902b7"


def traceparent(number, sampled=True):
    return "traceparent", f"00-{number:032x}-{PARENT}-0{sampled:d}"


@pytest.fixture(scope="module")
def exported(tiny_model):
    """The resource of all spans, and the spans by the number of their trace."""
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
            "OTEL_RESOURCE_ATTRIBUTES": "site=yard",
            "no_proxy": "*",
        }
        flags = "--model", tiny_model, *CPU, "--frontends", 1, "--http-port", 0
        with local_server(*flags, env=env) as server, Security().channel(server.address) as channel:
            stub, url = DetectorStub(channel), f"http://{server.http_address}"
            stub.Detect(request(JPEG, b"text", id="r1"), metadata=[traceparent(1)])
            list(stub.DetectStream(iter([request(JPEG)] * 2), metadata=[traceparent(2)]))
            requests.post(url, JPEG, headers=dict([traceparent(3)]))
            requests.post(f"{url}?timeout_ms=0", JPEG, headers=dict([traceparent(4)]))
            requests.post(f"{url}?model=absent", JPEG, headers=dict([traceparent(5)]))
            stub.Detect(request(JPEG), metadata=[traceparent(6, sampled=False)])
            requests.get(f"{url}/v1/models", headers=dict([traceparent(7)]))
            stub.Detect.future(request(JPEG, model="absent"), metadata=[traceparent(8)]).exception()
            requests.post(f"{url}/v2/models/tiny/infer", "{", headers=dict([traceparent(9)]))
            assert requests.post(url, JPEG, headers={"traceparent": "nonsense"}).ok
        collector.shutdown()  # the server has sent them all by the time it ends
    traces = {}
    for span in (span for each in received for scope in each.scope_spans for span in scope.spans):
        traces.setdefault(int.from_bytes(span.trace_id), []).append(span)
    return received[0].resource, traces


def attributes(owner):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in owner.attributes}


@pytest.mark.parametrize(("number", "protocol"), [(1, "grpc"), (3, "http")])
def test_a_span_a_stage_under_the_callers_span(exported, number, protocol):
    *stages, whole = exported[1][number]
    assert (whole.name, whole.kind, whole.parent_span_id.hex()) == ("detect", 2, PARENT)
    assert [span.name for span in stages] == ["intake", "queue", "decode", "network"]
    for span in stages:
        assert span.parent_span_id == whole.span_id
        assert whole.start_time_unix_nano <= span.start_time_unix_nano
        assert span.start_time_unix_nano <= span.end_time_unix_nano <= whole.end_time_unix_nano
    assert stages[-1].start_time_unix_nano < stages[-1].end_time_unix_nano
    assert attributes(whole)["ssdserve.protocol"] == protocol


def test_what_a_span_says(exported):
    resource, traces = exported
    assert {"service.name": "ssdserve", "site": "yard"}.items() <= attributes(resource).items()
    facts = {"code": "ok", "model": "tiny", "request_id": "r1", "images": 2, "failed_images": 1}
    assert {f"ssdserve.{n}": v for n, v in facts.items()}.items() <= attributes(
        traces[1][-1]
    ).items()
    outcomes = [(attributes(s)["ssdserve.code"], s.status.code) for s in traces[4] + traces[5]]
    assert outcomes == [("deadline_exceeded", 2), ("unknown_model", 0)]


def test_spans_follow_the_semantic_conventions(exported):
    from opentelemetry.semconv.attributes import http_attributes as http
    from opentelemetry.semconv.attributes import rpc_attributes as rpc
    from opentelemetry.semconv.attributes import url_attributes as url

    def values(number, *names):
        return [attributes(exported[1][number][-1])[name] for name in names]

    for number, method in (1, "Detect"), (2, "DetectStream"):
        found = values(number, rpc.RPC_SYSTEM_NAME, rpc.RPC_METHOD, rpc.RPC_STATUS_CODE)
        assert found == ["grpc", f"ssdserve.v1.Detector/{method}", "OK"]
    names = http.HTTP_REQUEST_METHOD, url.URL_SCHEME, url.URL_PATH, http.HTTP_RESPONSE_STATUS_CODE
    for number, status in (3, 200), (4, 504), (5, 404):
        assert values(number, *names) == ["POST", "http", "/", status]
    assert values(8, rpc.RPC_STATUS_CODE) == ["NOT_FOUND"]
    assert values(9, http.HTTP_ROUTE, names[-1]) == ["/v2/models/{model}/infer", 400]


def test_which_requests_have_spans(exported):
    _, traces = exported
    assert [span.name for span in traces[2]].count("detect") == 2
    assert len(traces) == 8 and not {6, 7} & traces.keys()  # a bad traceparent starts a new trace


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:9"},
        {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_SDK_DISABLED": "TRUE"},
    ],
)
def test_nothing_is_loaded_while_traces_are_off(variables):
    code = "import sys; from ssdserve.server.telemetry.start_tracer import start_tracer\n"
    code += "print(start_tracer(), 'opentelemetry' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-P", "-c", code], env=variables, text=True)
    assert output == "None False\n"


def test_a_missing_extra_is_named(monkeypatch, caplog):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
    monkeypatch.setitem(sys.modules, "ssdserve.server.telemetry.traces", None)
    assert start_tracer() is None and "[traces]" in caplog.text
