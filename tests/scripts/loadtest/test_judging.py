"""The checks, the percentiles and the search, without a server."""

import math
import random
from array import array

import numpy as np
import pytest

from ssdserve.proto import detector_pb2 as pb
from ssdserve.scripts.loadtest.checks import Checker, KnownAnswers, PreparedRequest
from ssdserve.scripts.loadtest.measurement import Measurement, Samples
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.scripts.loadtest.protocols import OwnFormat
from ssdserve.scripts.loadtest.search import highest_rate
from ssdserve.scripts.loadtest.sender import _LoadStep, poisson_times

# (class, score, left edge) of boxes 100 wide
KNOWN = [(1, 0.9, 0), (2, 0.6, 300), (1, 0.31, 600)]


def result(boxes=KNOWN, **fields):
    found = [
        pb.Detection(class_id=class_id, score=score, box=pb.Box(x1=x, x2=x + 100, y2=100))
        for class_id, score, x in boxes
    ]
    return pb.Result(**{"id": "0", **fields}, detections=pb.DetectionList(detections=found))


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({}, None),
        ({"results": [result([(1, 0.895, 0.4), (2, 0.61, 300), KNOWN[2]])]}, None),
        ({"results": [result(KNOWN[:2])]}, None),  # fell under the threshold
        ({"results": [result([(1, 0.9, 15), *KNOWN[1:]])]}, None),  # NMS kept its neighbour
        ({"results": [result([(1, 0.9, 60), *KNOWN[1:]])]}, "wrong_boxes"),
        ({"results": [result([(3, 0.9, 0), *KNOWN[1:]])]}, "wrong_boxes"),
        ({"results": [result([(1, 0.8, 0), *KNOWN[1:]])]}, "wrong_boxes"),
        ({"results": [result(KNOWN[1:])]}, "wrong_boxes"),
        ({"results": [result([(1, 0.95, 900), *KNOWN])]}, "wrong_boxes"),
        ({"results": [result(width=5)]}, "wrong_size"),
        ({"results": [result(id="1")]}, "wrong_id"),
        ({"id": "another"}, "wrong_id"),
        ({"results": []}, "wrong_count"),
        ({"model_version": "new"}, "model_changed"),
        ({"error": pb.Error(code="overloaded")}, "overloaded"),
    ],
)
def test_rounding_passes_and_wrong_answers_do_not(fields, fault):
    known = (result().SerializeToString(),)
    checker = Checker(
        KnownAnswers((), known, b"", "model", "", "cpu", 0.3, 0.6, 10, False), OwnFormat({}, None)
    )
    request = PreparedRequest("r", (0,), b"", set())
    reply = pb.DetectResponse(**{"id": "r", "results": [result()], **fields})
    for _ in range(2):  # the second time from memory
        assert checker.faults(request, reply.SerializeToString()) == ([fault] if fault else [])


def test_arrivals_are_poisson():
    random.seed(0)
    gaps = np.diff([5, *poisson_times(200, 5, 55)])
    assert (len(gaps), gaps.sum()) == pytest.approx((10_000, 50), rel=0.03)
    assert gaps.std() / gaps.mean() == pytest.approx(1, rel=0.05)  # even gaps would give 0


def test_the_warm_up_is_left_out_but_for_wrong_answers():
    step = _LoadStep(
        Load(batch=2, seconds=5, warmup=1), 100, [], [PreparedRequest("", (), b"x", set())], *"  "
    )
    for due, done, faults in (
        (100.1, 100.2, []),
        (100.2, 100.3, ["overloaded", "wrong_boxes"]),
        (100.9, 101.1, []),  # counts for the rate only
        (102, 102.5, []),
        (103, 103.5, ["overloaded"]),
        (105.75, 106.75, []),  # and this for the latency only
    ):
        step._record(due, done, faults)
    samples = step._samples
    assert (samples.images, list(samples.latencies)) == (5, [0.5, math.inf, 1])
    assert samples.errors == {"wrong_boxes": 1, "overloaded": 1}


def measured(load, seconds, images=0):
    return Measurement.of(load, [Samples(images, array("d", seconds))])


def test_percentiles_count_a_failure_as_the_slowest():
    times = [index / 1000 for index in range(1, 996)] + [math.inf] * 5
    assert measured(Load(), times).latency == pytest.approx((500, 900, 990, math.inf))
    assert not measured(Load(), []).meets(1e9)


@pytest.mark.parametrize("first_guess", [10, 900, 50_000])
def test_the_search_finds_a_queues_limit(first_guess):
    def queue(load):  # M/M/1 at 1,000 a second: p99 is 50 ms at 908 a second
        spare = 1000 - (load.rate or 0)
        return measured(load, [math.log(100) / spare if spare > 0 else math.inf], first_guess * 10)

    assert 908 / 1.05 <= highest_rate(queue, Load(), 50).load.rate <= 908
    assert highest_rate(queue, Load(), 1) is None
