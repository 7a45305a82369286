"""Metrics and the log."""

import re
import time

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram

from ssdserve import Client
from ssdserve.server.telemetry import prometheus
from ssdserve.server.telemetry.prometheus import Metrics
from ssdserve.server.telemetry.recorder import MetricsRecorder
from tests.server.protocols.scene import tagged_png
from tests.server.rig import CPU, GPU, JPEG, refusal, running, wait_until
from tests.support import image_files as files
from tests.support.material import ROOT

MANUAL = ROOT / "docs" / "operations.md"
GRPCS_OWN = re.compile(r"[IWE]\d{4} |WARNING: All log messages before absl")


@pytest.mark.parametrize(
    "device", [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.kernels)]
)
def test_one_endpoint_adds_up_all_processes(tmp_path, shared_flags, kernel_environment, device):
    flags = *shared_flags, *device, "--cache-mib", 4
    with running(tmp_path, *flags, env=kernel_environment) as rig:
        codes = {s.labels["code"] for s in rig.samples() if s.name == "ssdserve_requests_total"}
        assert {"ok", "overloaded", "internal"} <= codes  # or rate() would miss the first of each
        png = files.saved(files.picture(), "PNG")
        with Client(rig.address, connections=10) as client:
            for _ in range(10):
                client.detect([JPEG, png, b"text"])
            client.detect(JPEG, "boxed")  # models share the cache
        refusal(rig.send(JPEG, model="none"))
        rig.wait_for("requests_total", 11, code="ok")
        rig.wait_for("requests_total", 1, code="unknown_model")
        rig.wait_for("images_total", 30, model="tiny")
        refusal(rig.send(JPEG, model="boxed", options={"labels": {"labels": ["unicorn"]}}))
        rig.wait_for("model_requests_total", 1, model="boxed", code="invalid_argument")
        for model, requests, failed in (("tiny", 10, 10), ("boxed", 1, 0)):
            rig.wait_for("model_requests_total", requests, model=model, code="ok")
            rig.wait_for("model_seconds_count", requests, model=model)
            rig.wait_for("failed_images_total", failed, model=model)
        for model in rig.client.list_models().models:
            assert rig.metric("model_info", model=model.name, version=model.version) == 1
        rig.wait_for("image_errors_total", 10, code="not_an_image")
        rig.wait_for("batch_size_sum", 21)
        rig.wait_for("decodes_total", 10, decoder="cache")
        rig.wait_for("decodes_total", int(device is GPU), decoder="gpu")
        rig.wait_for("decodes_total", 10 + (device is CPU), decoder="pillow")
        for stage in ("intake", "queue", "decode", "network", "total"):
            rig.wait_for("stage_seconds_count", 11, stage=stage)
            assert 0 < rig.metric("stage_seconds_sum", stage=stage) < 600
        assert rig.metric("cache_bytes") >= 96 * 64
        assert (rig.metric("gpu_memory_bytes") > 0) == (device is GPU)

        for frontend in rig.frontends():
            frontend.kill()
        rig.wait_for("restarts_total", 2, process="frontend")
        assert rig.metric("requests_total", code="ok") == 11


def test_pillows_time_counts_as_decoding(cpu):
    cpu.wait_for("queued_images", 0)
    with cpu.flag("hold"):
        call = cpu.send(tagged_png("stall"))
        cpu.wait_for("queued_images", 1)
        time.sleep(0.5)
    timing = call.result().timing
    assert timing.decode_ms >= 500 and timing.intake_ms + timing.decode_ms <= timing.total_ms


def test_no_label_is_a_callers_and_every_metric_is_in_the_manual(cpu):
    word, before = "callers-word", cpu.metric("requests_total")
    regions = {"regions": [{"name": word, "box": {"x2": 1, "y2": 1}}]}
    cpu.send(JPEG, word.encode(), id=word, options={"regions": regions}).result()
    refusal(cpu.send(JPEG, model=word))
    refusal(cpu.send(JPEG, options={"labels": {"labels": [word]}}))
    wait_until(lambda: cpu.metric("requests_total") >= before + 3)
    samples = cpu.samples()
    assert word not in str(samples)
    for name in {sample.name for sample in samples}:
        if not name.endswith(("_bucket", "_sum", "_created")):
            assert f"`{name.removesuffix('_count')}`" in MANUAL.read_text()


def test_the_log_is_json_lines_that_name_the_request(cpu):
    forged = 'x"}\n{"level": "error", "message": "forged"}\x1b[2J'
    cpu.send(JPEG, b"<html>", id="served").result()
    refusal(cpu.send(JPEG, id=forged, model="none\n"))
    refusal(cpu.send(JPEG, id="y" * 10_000, model="none"))
    events = cpu.events()
    others = [line for line in cpu.log_text().splitlines() if not line.startswith("{")]
    assert all(GRPCS_OWN.match(line) for line in others), others
    assert not any(event["message"] == "forged" for event in events)
    assert all({"time", "level", "process", "pid", "message"} <= event.keys() for event in events)

    def about(request_id):
        found = [event for event in events if event.get("request_id") == request_id]
        return [(event["level"], event.get("code"), event.get("model")) for event in found]

    assert about("served") == [("debug", "not_an_image", None), ("debug", None, "tiny")]
    assert about(forged) == about("y" * 128) == [("info", "unknown_model", None)]


def test_a_callers_bad_files_raise_no_warnings(cpu):
    before = len(cpu.events())
    cpu.client.detect([data for data, _, _ in files.bad_files(files.picture()).values()])
    assert {event["level"] for event in cpu.events()[before:]} == {"debug"}
    assert "Warning" not in cpu.log_text()


def test_a_callers_text_stays_on_its_line_in_the_text_log(tmp_path, tiny_model):
    with running(tmp_path, "--model", tiny_model, *CPU, "--log-format", "text") as rig:
        refusal(rig.send(JPEG, id="a\nERROR forged\x1b[2J", model="none"))
        assert "request_id=a\\nERROR forged\\x1b[2J code=unknown_model\n" in rig.log_text()


def test_histograms_count_as_the_librarys_own():
    metrics, recorder, registry = Metrics(), MetricsRecorder(), CollectorRegistry()
    theirs = Histogram("ssdserve_batch_size", "", registry=registry, buckets=prometheus._SIZES)
    for sizes in np.random.default_rng(0).integers(0, 300, (3, 500)).tolist():
        for size in sizes:
            recorder.observe(size, "batch_size")
            theirs.observe(size)
        metrics.add("worker", recorder.drain())
    for sample in theirs.collect()[0].samples[:-1]:  # the last is the time of its creation
        assert metrics.registry.get_sample_value(sample.name, sample.labels) == sample.value


def test_only_the_versions_in_service_are_listed():
    metrics = Metrics()
    for version in ("old", "new"):
        metrics.set_models([("tiny", version, "onnx")])
    (info,) = [each for each in metrics.registry.collect() if each.name == "ssdserve_model_info"]
    assert [sample.labels["version"] for sample in info.samples] == ["new"]


def test_a_card_that_workers_share_counts_once():
    metrics = Metrics()
    for worker, card in (("old", 0), ("new", 0), ("other", 1)):
        metrics.place(worker, card)
        metrics.set_levels(worker, {("gpu_memory_bytes",): 100, ("cache_bytes",): 1})
    metrics.forget("old")
    metrics.place("newer", 0)
    metrics.set_levels("newer", {("gpu_memory_bytes",): 100})
    value = metrics.registry.get_sample_value
    assert (value("ssdserve_gpu_memory_bytes"), value("ssdserve_cache_bytes")) == (200, 2)
