import csv
import errno
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from array import array
from types import SimpleNamespace

import grpc
import pytest
from click.testing import CliRunner
from PIL import Image

from ssdserve.scripts.commands.loadtest import MISSED
from ssdserve.scripts.loadtest.harness import Harness
from ssdserve.scripts.loadtest.measurement import Measurement, Samples
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.scripts.main import main
from tests.scripts.loadtest.fake_server import FakeDetector, refuse, serving


@pytest.fixture
def loadtest(tmp_path):
    photos, report = tmp_path / "photos", tmp_path / "report.json"
    photos.mkdir()
    for index in range(5):
        (photos / f"{index}.jpg").write_bytes(bytes([index]) * 1000)

    def run(detector, flags, *more, credentials=None):
        usual = ["--processes=1", "--connections=2", "--seconds=0.5", "--warmup=0.1"]
        usual = [flag for flag in usual if flag.partition("=")[0] not in flags.split()]
        report.unlink(missing_ok=True)
        with serving(detector, credentials) as address:
            places = [photos, "--server", address, "--json", report]
            arguments = ["loadtest", *map(str, [*places, *usual, *flags.split(), *more])]
            outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
        document = json.loads(report.read_text()) if report.exists() else {"steps": []}
        return SimpleNamespace(status=outcome.exit_code, output=outcome.output, **document)

    return run


def test_a_sweep_reports_every_step_in_every_form(loadtest, tmp_path):
    (tmp_path / "photos" / "empty.jpg").touch()
    server, table, plot = FakeDetector(), tmp_path / "out.csv", tmp_path / "out.png"
    flags = "--concurrency 1,4 --batch 3 --processes 2 --connections 4 --max-p99 50000 --warmup 0"
    run = loadtest(server, flags, "--csv", table, "--plot", plot)
    assert run.status == 0
    assert "empty.jpg: it is empty" in run.output
    assert "fake on [x], 5 photos" in run.output
    assert len(server.peers) == 4
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["concurrency"] for row in rows] == ["1", "4"]
    for step, row in zip(run.steps, rows, strict=True):
        assert (step["errors"], step["server_queue_ms"]) == ({}, 2)
        assert 0 < step["p50_ms"] <= step["p99_ms"] <= step["p99_9_ms"] == float(row["p99_9_ms"])
        assert 0 <= step["requests"] - step["images_per_second"] * 0.5 / 3 <= 4
    assert Image.open(plot).width > 500


@pytest.mark.parametrize("transport", ["", "--stream"])
def test_an_open_loop_shows_a_stall_in_its_tail(loadtest, transport):
    server = FakeDetector(lambda reply, number, context: number == 1 and time.sleep(0.6))
    run = loadtest(server, f"--rate 100 --warmup 0 --timeout 60 --max-p99 200 {transport}")
    # Arrivals go on during the stall, which outlasts the step, so most wait for much of it.
    assert run.steps[0]["requests"] == len(server.arrivals) > 10
    assert run.steps[0]["p90_ms"] > 250
    assert run.status == MISSED
    assert bool(server.streams) == bool(transport)


@pytest.mark.parametrize("transport", ["", "--stream"])
def test_errors_are_counted_by_kind_and_count_against_the_bound(loadtest, transport):
    def spoil(reply, number, context):
        if number == 1:
            reply.results[1].error.code = "out_of_memory"
        elif number == 2:
            reply.results[0].detections.detections[0].box.x2 += 500
        else:
            refuse(context, grpc.StatusCode.UNAVAILABLE, "overloaded")

    server = FakeDetector(spoil)
    run = loadtest(server, f"--rate 200 --batch 2 --warmup 0 --connections 64 {transport}")
    refused = 2 * (run.steps[0]["requests"] - 2)
    assert run.steps[0]["errors"] == {"overloaded": refused, "out_of_memory": 1, "wrong_boxes": 1}
    assert run.steps[0]["p99_9_ms"] is None
    assert run.status == MISSED
    assert "got a wrong answer" in run.output


@pytest.mark.parametrize("transport", ["", "--stream"])
def test_a_server_that_hangs_times_out(loadtest, transport):
    def hang(reply, number, context):
        ended = threading.Event()
        if context.add_callback(ended.set):
            ended.wait()

    run = loadtest(FakeDetector(hang), f"--rate 50 --warmup 0 --timeout 2 {transport}")
    assert run.steps[0]["errors"].keys() == {"deadline_exceeded"}
    assert run.status == MISSED


def test_a_rate_that_the_harness_cannot_send_draws_a_warning(loadtest):
    run = loadtest(FakeDetector(), "--rate 1e9 --seconds 0.05 --warmup 0 --timeout 3")
    assert "the harness may be the limit" in run.output


def test_a_search_reports_the_rate_that_it_confirmed(loadtest, monkeypatch):
    def queue(harness, load, watch=None):  # M/M/1 at 100 a second: p99 is 120 ms at 62 a second
        spare = 100 - (load.rate or 0)
        p99 = math.log(100) / spare if spare > 0 else math.inf
        return Measurement.of(load, [Samples(50, array("d", [p99]))])

    monkeypatch.setattr(Harness, "run", queue)
    run = loadtest(FakeDetector(), "--search --max-p99 120")
    assert run.status == 0
    assert 58 <= run.highest_rate <= 62
    assert run.steps[-1]["p99_ms"] <= 120


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_mutual_tls_and_a_token(loadtest, tmp_path, monkeypatch):
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    pair = (key.read_bytes(), cert.read_bytes())
    credentials = grpc.ssl_server_credentials([pair], pair[1], require_client_auth=True)

    def run():
        flags = ("--ca", cert, "--cert", cert, "--key", key)
        return loadtest(FakeDetector(token="secret"), "--stream", *flags, credentials=credentials)

    refused = run()
    assert (refused.status, "unauthenticated" in refused.output) == (1, True)
    monkeypatch.setenv("SSDSERVE_TOKEN", "secret")
    accepted = run()
    assert (accepted.status, accepted.steps[0]["errors"]) == (0, {})


@pytest.mark.parametrize(
    "flags",
    [
        "--search",
        "--rate 5 --concurrency 2",
        "--rate nan",
        "--concurrency 1,0",
        "--plot out.doc",
        "--csv missing/folder/out.csv",
        "--csv /dev/null/out.csv",
    ],
)
def test_wrong_flags_are_refused_before_any_load(loadtest, flags):
    server = FakeDetector()
    assert loadtest(server, flags).status == 2
    assert not server.arrivals


def test_a_photo_too_large_to_send_is_left_out(loadtest, tmp_path):
    with (tmp_path / "photos" / "huge.jpg").open("wb") as file:
        file.truncate(200 << 20)
    run = loadtest(FakeDetector(), "")
    assert (run.status, run.photos) == (0, 5)
    assert "huge.jpg: the image is larger than the limit" in run.output


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_an_output_that_fails_loses_no_other(loadtest, tmp_path):
    run = loadtest(FakeDetector(), "--csv /dev/full --plot", tmp_path / "out.svg")
    assert (run.status, len(run.steps), (tmp_path / "out.svg").exists()) == (1, 1, True)
    assert "No space left" in run.output and "Latency, ms" in run.output


def test_reports_that_do_not_reach_the_disk_leave_the_previous_ones(
    loadtest, tmp_path, monkeypatch
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    reports = [tmp_path / name for name in ("out.csv", "out.png")]
    for report in reports:
        report.write_text("the last")
    monkeypatch.setattr(os, "fsync", full)
    run = loadtest(FakeDetector(), "", "--csv", reports[0], "--plot", reports[1])
    assert run.status == 1 and "No space left" in run.output
    assert {report.read_bytes() for report in reports} == {b"the last"} and not run.steps


def test_the_server_of_the_environment_is_the_one_asked(tmp_path):
    (tmp_path / "empty.jpg").touch()
    with serving(FakeDetector(), None) as address:
        outcome = CliRunner(env={"SSDSERVE_SERVER": address}).invoke(
            main, ["loadtest", str(tmp_path)]
        )
    assert "empty.jpg: it is empty" in outcome.output


def test_slow_rates_keep_their_fractions():
    assert [str(Load(rate=rate)) for rate in (0.4, 2.5, 8000)] == ["0.4/s", "2.5/s", "8,000/s"]
