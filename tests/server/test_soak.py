"""Mixed sizes, bad files, cancellations and two killed workers, with every reply checked.

SSDSERVE_SOAK_SECONDS=300 pytest -s tests/server/test_soak.py -m gpu
"""

import asyncio
import itertools
import math
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
import pytest
from PIL import Image

from ssdserve.limits import MIB
from ssdserve.models.bundle.store import save_bundle
from ssdserve.models.importers import ImportSettings, import_model
from ssdserve.proto import detector_pb2 as pb
from tests.server.boxes import MIN_SCORE
from tests.server.rig import CPU, GPU, PATIENCE, running, wait_until
from tests.server.soak import Traffic, agrees, cases_from, same_boxes
from tests.support import image_files as files
from tests.support.material import photos, shared

SECONDS = float(os.environ.get("SSDSERVE_SOAK_SECONDS", 5))
# The C allocator's free lists and the touched part of an arena swing by this much in a process.
# In a short run they are still filling.
HOST_SWING = (12 if SECONDS >= 200 else 48) * MIB
GPU_SWING = 4 * MIB
QUIET = "--log-level", "warning"

pytestmark = pytest.mark.timeout(SECONDS + 300)


class Reading(NamedTuple):
    host: int  # bytes of all processes, not counting shared memory or files
    gpu: float
    descriptors: int


def read(rig):
    processes = [psutil.Process(rig.process.pid), *rig.frontends(), *rig.workers()]
    host = sum(memory.rss - memory.shared for memory in (p.memory_info() for p in processes))
    return Reading(host, rig.metric("gpu_memory_bytes"), sum(p.num_fds() for p in processes))


def watch(rig, seconds):
    """The medians over that time."""
    end, readings = time.monotonic() + seconds, []
    while len(readings) < 3 or time.monotonic() < end:
        time.sleep(min(1, seconds / 5))
        readings.append(read(rig))
    return Reading(*map(statistics.median, zip(*readings, strict=True)))


def kill_worker(rig, traffic):
    restarts = rig.metric("restarts_total", process="worker")
    traffic.outages.append(outage := [time.monotonic(), math.inf])
    rig.workers()[0].kill()
    rig.wait_for("restarts_total", restarts + 1, process="worker")
    rig.wait_for("workers", 1)
    rig.wait_for_health()
    answered = traffic.totals["requests"]
    wait_until(lambda: traffic.totals["requests"] > answered + 20)
    outage[1] = time.monotonic() + 1  # each front end hears of the new worker by itself
    print(f"killed the worker; answering again after {outage[1] - 1 - outage[0]:.1f} s", flush=True)


def learn(rig, cases, min_score):
    """Each case's result on the idle server. They must differ, or a mix-up would pass."""
    for case in cases:
        (case.known,) = rig.stub.Detect(pb.DetectRequest(images=[case.image]), PATIENCE).results
    good = [case.known for case in cases if case.known.HasField("detections")]
    assert len(good) == sum(case.image.HasField("options") for case in cases)
    pairs = list(itertools.combinations(good, 2))
    assert sum(same_boxes(a, b, min_score) for a, b in pairs) <= 0.01 * len(pairs)


def soak(rig, cases, min_score, callers, most_images):
    learn(rig, cases, min_score)
    traffic, began = Traffic(rig.address, cases, min_score, most_images), time.monotonic()
    readings = []

    def phase(name, share):
        readings.append(reading := watch(rig, share * SECONDS))
        print(
            f"{time.monotonic() - began:5.0f} s, {name}: host {reading.host / MIB:.0f} MiB, "
            f"GPU {reading.gpu / MIB:.0f} MiB, {reading.descriptors:.0f} descriptors, "
            f"{traffic.totals['images right']:,} images right",
            flush=True,
        )

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(asyncio.run, traffic.run(callers))
        try:
            phase("first worker", 0.1)
            kill_worker(rig, traffic)
            phase("second worker", 0.1)
            kill_worker(rig, traffic)
            for name in ("third worker", "early", "middle", "late"):
                phase(name, 0.2)
        finally:
            traffic.stopping = True
            sending.result()
            totals = {"wrong": 0, "missing": 0, **traffic.totals}
            print(f"{time.monotonic() - began:.0f} s: {totals}", *traffic.faults, sep="\n")

    counted = ("decodes_total", "flagged_images_total", "dropped_images_total", "restarts_total")
    for sample in rig.samples():
        if sample.name.removeprefix("ssdserve_") in counted:
            print(sample.name, *sample.labels.values(), int(sample.value))
    assert not traffic.faults
    assert all(totals.get(kind) for kind in ("images right", "bad files named", "cancelled"))
    assert totals["sent again, unavailable"]
    assert rig.metric("restarts_total") == 2
    rig.wait_for("queued_images", 0)
    first, *_, early, _, late = readings
    processes = len(rig.frontends()) + 1
    assert late.host - early.host < processes * HOST_SWING
    assert late.descriptors - early.descriptors < processes * 16
    assert late.gpu - min(first.gpu, early.gpu) < GPU_SWING


@pytest.mark.gpu
@pytest.mark.whole_card  # the card's memory is measured
def test_soak_on_the_gpu(tmp_path):
    source = shared("models/ssd_mobilenet_v1_coco")
    bundle = import_model(source / "detect.tflite", ImportSettings(labels=source / "labelmap.txt"))
    save_bundle(bundle, tmp_path / "model")
    pictures = [Image.open(path).convert("RGB") for path in photos(63)]
    cases = cases_from(pictures, (320, 640, 1920, 96, 640, 4000, 1280), min_score=0.35)
    with running(tmp_path, "--model", tmp_path / "model", *GPU, *QUIET, frontends=4) as rig:
        soak(rig, cases, 0.35, callers=24, most_images=32)
        assert rig.metric("decodes_total", decoder="gpu") > rig.metric("decodes_total") / 2


def test_soak_on_the_cpu(tmp_path, tiny_model):
    pictures = [files.picture(seed=seed) for seed in range(18)]
    cases = cases_from(pictures, (64, 160, 640, 16), MIN_SCORE)
    with running(tmp_path, "--model", tiny_model, *CPU, *QUIET) as rig:
        soak(rig, cases, MIN_SCORE, callers=4, most_images=8)


def test_the_soak_would_notice_a_wrong_answer():
    def result(score=0.8, x2=50, **changes):
        found = [{"class_id": 1, "score": score, "box": {"x2": x2, "y2": 50}}]
        fields = {"id": "a", "width": 100, "height": 100, "detections": {"detections": found}}
        return pb.Result(**fields | changes)

    assert agrees(result(score=0.805, x2=50.5), result(), 0.35)
    wrong = [result(score=0.7), result(x2=55), result(id="b"), result(width=101)]
    wrong += [result(detections={}), result(detections=None, error={"code": "internal"})]
    assert not any(agrees(each, result(), 0.35) for each in wrong)
