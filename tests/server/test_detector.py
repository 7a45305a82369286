"""The pipeline in process."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ssdserve import DetectError, Detector, SetupError
from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import JPEG, PATIENCE, wait_until
from tests.support import image_files as files


@pytest.fixture(scope="module", params=["no", pytest.param("yes", marks=pytest.mark.kernels)])
def detector(request, tiny_model):
    with Detector(tiny_model, use_gpu=request.param, engine="fused") as opened:
        assert (opened.list_models().device == "cpu") == (request.param == "no")
        yield opened


def test_it_gives_a_servers_results(detector, cpu, tmp_path):
    picture = files.picture()
    (tmp_path / "a.jpg").write_bytes(files.turned_jpeg(picture, 6))
    sources = [tmp_path / "a.jpg", tmp_path / "none.jpg", JPEG[:-2], JPEG[:900], picture, b"", 7]
    options = {"flip_vertical": True, "regions": {"left": (0, 0, 0.75, 1)}, **EVERY_BOX}
    ours, theirs = detector.detect(sources, **options), cpu.client.detect(sources, **options)
    for one, other in zip(ours, theirs, strict=True):
        assert one.to_dict() | {"detections": 0} == other.to_dict() | {"detections": 0}
        if not other.error:
            assert_same(rows(one.detections), rows(other.detections))
            assert {found.region for found in one.detections} == {"left"}
    assert [result.error is None for result in ours] == [1, 0, 1, 0, 1, 0, 0]


def test_long_lists_keep_their_order_and_threads_may_share_it(detector):
    def widths(first):
        pictures = (files.picture(first + n, 8) for n in range(200 if first == 1 else 10))
        return [result.width for result in detector.detect(pictures)]

    with ThreadPoolExecutor(3) as threads:
        long, *short = threads.map(widths, (1, 300, 400))
    assert (long, short) == (list(range(1, 201)), [list(range(n, n + 10)) for n in (300, 400)])
    assert detector.detect([]) == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": "other"}, "tiny"),
        ({"min_score": "high"}, "from 0 to 1"),
        ({"min_score": [0.5]}, "min_score"),
        ({"threshold": 0.5}, "min_score"),
        ({"tiles": 3}, "tiles"),
        ({"labels": ["cow"]}, "cat, dog, bird"),
    ],
)
def test_a_bad_request_raises_as_in_the_client(detector, arguments, words):
    with pytest.raises(DetectError, match=words) as caught:
        detector.detect(JPEG, **arguments)
    assert caught.value.code in ("invalid_argument", "unknown_model")
    assert detector.detect(JPEG)[0].detections


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
def test_it_gives_back_its_threads_and_files(tiny_model, closed):
    def use():
        detector = Detector(tiny_model, use_gpu="no")
        assert detector.detect(files.saved(files.picture(), "PNG"))[0].detections
        if closed:
            detector.close()
            detector.close()
            with pytest.raises(DetectError, match="closed"):
                detector.detect(JPEG)

    def sockets_and_rings():
        gc.collect()
        return psutil.Process().num_fds()

    threads, before = set(threading.enumerate()), sockets_and_rings()
    use()
    wait_until(lambda: sockets_and_rings() <= before and set(threading.enumerate()) <= threads)


def test_a_script_that_never_closes_it_still_ends(tiny_model):
    script = "import sys, ssdserve; d = ssdserve.Detector(sys.argv[1], use_gpu='no'); d.detect(b'')"
    command = [sys.executable, "-c", script, tiny_model]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_what_cannot_be_opened_is_named(tmp_path, tiny_model):
    with pytest.raises(SetupError, match="bundle"):
        Detector(tmp_path, use_gpu="no")
    with pytest.raises(SetupError, match="optional"):
        Detector(tiny_model, use_gpu=True)
    with pytest.raises(SetupError, match="fused"):
        Detector(tiny_model, use_gpu="no", engine="fast")
