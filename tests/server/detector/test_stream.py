"""`Detector.stream`. Its window is a `Client`'s, which tests/core/test_frame_window.py covers."""

import itertools
import threading

import pytest

from ssdserve import DetectError, Detector
from tests.server.rig import JPEG, PATIENCE, wait_until


def test_a_result_does_not_wait_for_the_next_frame(detector):
    answered = threading.Semaphore(0)

    def camera():
        for frame in (JPEG, b"<html>", JPEG):
            yield frame
            assert answered.acquire(timeout=PATIENCE)
        raise OSError("unplugged")

    codes = []
    with pytest.raises(OSError, match="unplugged"):
        for result in detector.stream(camera()):
            codes.append(result.error and result.error.code)
            answered.release()
    assert codes == [None, "not_an_image", None]


def test_a_slow_reader_of_a_live_source_gets_the_newest_frame(detector):
    over = threading.Event()

    def camera():
        yield from [JPEG] * 50
        over.set()

    results = detector.stream(camera(), drop_stale=True)
    assert next(results).id == "0" and over.wait(PATIENCE)
    rest = [result.id for result in results]
    assert len(rest) <= 2 and rest[-1] == "49"


def test_a_late_frame_fails_alone(detector):
    results = list(detector.stream([JPEG] * 6, timeout=0))
    assert [(result.id, result.error.code) for result in results] == [
        (str(index), "deadline_exceeded") for index in range(6)
    ]


def test_a_closed_stream_lets_go_of_its_source(detector):
    before = set(threading.enumerate())
    results = detector.stream(itertools.repeat(JPEG))
    assert next(results).detections
    feeders = [t for t in set(threading.enumerate()) - before if t.name == "ssdserve-frames"]
    results.close()
    wait_until(lambda: feeders and not feeders[0].is_alive())


@pytest.mark.parametrize("method", ["detect_iter", "stream"])
def test_closing_the_detector_ends_what_is_under_way(tiny_model, method):
    with Detector(tiny_model, use_gpu="no") as detector:
        results = getattr(detector, method)(itertools.repeat(b""))
        next(results)
    with pytest.raises(DetectError, match="closed"):
        list(results)
