"""`Detector.detect` and `detect_iter`, held to a `Client`'s results."""

import gc
import io
import itertools
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ssdserve import DetectError, Detector, Image, Options, RawPixels, SetupError
from ssdserve.server.frontend import intake
from ssdserve.server.in_process import pipeline
from ssdserve.server.in_process.transport import BATCH_BYTES
from ssdserve.server.worker.cpu import CpuBackend
from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.server.rig import JPEG, PATIENCE, wait_until
from tests.support import image_files as files


@pytest.mark.parametrize(
    "detector", ["no", pytest.param("yes", marks=pytest.mark.kernels)], indirect=True
)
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
        ({"timeout": -1}, "timeout"),
        ({"model": 3}, "model"),
    ],
)
def test_a_bad_request_raises_as_in_the_client(detector, arguments, words):
    for method in (detector.detect, detector.stream):
        with pytest.raises(DetectError, match=words) as caught:
            list(method([JPEG], **arguments))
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


def test_what_cannot_be_opened_is_named(tmp_path, tiny_model):
    with pytest.raises(SetupError, match="bundle"):
        Detector(tmp_path, use_gpu="no")
    with pytest.raises(SetupError, match="optional"):
        Detector(tiny_model, use_gpu=True)
    with pytest.raises(SetupError, match="fused"):
        Detector(tiny_model, use_gpu="no", engine="fast")


@pytest.mark.parametrize("method", ["detect", "detect_iter", "stream"])
def test_any_mixture_of_sources_gives_a_clients_results(detector, cpu, tmp_path, method):
    def sources():
        chance = random.Random(1)
        for width in range(16, 66):
            picture = files.picture(width, 16)
            data, path = files.saved(picture), tmp_path / f"caf\u00e9 {width}.jpg"
            path.write_bytes(data)
            forms = [
                *(data, bytearray(data), memoryview(data), io.BytesIO(data), path, str(path)),
                memoryview(np.frombuffer(data, np.uint8).repeat(2)[::2]),
                *(picture, np.asarray(picture), RawPixels.from_array(np.asarray(picture), "bgr")),
                Image(path, "named"),
                Image(data, options=Options(labels=("dog",))),
                Image(data, options=Options(labels=("cow",))),
                *(tmp_path, f"{path}\0", "", None, np.zeros((4, 4), "float32")),
            ]
            yield forms[width % len(forms)] if width < 16 + len(forms) else chance.choice(forms)

    ours = list(getattr(detector, method)(sources(), **EVERY_BOX))
    theirs = cpu.client.detect(sources(), **EVERY_BOX)
    assert 25 < sum(result.error is None for result in theirs) < 50
    for one, other in zip(ours, theirs, strict=True):
        assert one.to_dict() | {"detections": 0} == other.to_dict() | {"detections": 0}
        if not other.error:
            assert_same(rows(one.detections), rows(other.detections), at_least=0)


def test_paths_keep_their_order_whatever_their_size(detector, tmp_path):
    """Files are read many to a buffer, which some fill and one exceeds."""
    padding = {3: BATCH_BYTES // 2, 4: BATCH_BYTES // 2, 70: BATCH_BYTES}
    paths = [tmp_path / f"{n}.jpg" for n in range(80)]
    for n, path in enumerate(paths):
        path.write_bytes(files.saved(files.picture(8 + n, 8)))
        os.truncate(path, path.stat().st_size + padding.get(n, 0))
    os.truncate(paths[10], 0)
    os.truncate(paths[11], detector.list_models().limits.max_image_bytes + 1)
    paths[12].unlink()
    results = detector.detect(paths)
    assert [result.id for result in results] == list(map(str, paths))
    assert [result.error.code if result.error else result.width for result in results] == [
        *range(8, 18),
        *("empty_image", "too_large", "unreadable_file"),
        *range(21, 88),
    ]


def test_a_pipe_is_read_once(detector, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(JPEG,), daemon=True).start()
    assert detector.detect(pipe, timeout=PATIENCE)[0].detections


def test_an_endless_source_is_read_only_as_needed(detector):
    taken = itertools.count()
    results = detector.detect_iter(b"" for _ in taken)
    assert [result.id for result in itertools.islice(results, 1000)] == list(map(str, range(1000)))
    results.close()
    sizes = detector.batching()
    assert next(taken) <= 1000 + (sizes.ahead + 1) * sizes.most_images
    assert detector.detect(JPEG)[0].detections


@pytest.mark.parametrize("method", ["detect_iter", "stream"])
@pytest.mark.parametrize("read_only", [False, True])
def test_a_source_may_reuse_its_buffer(detector, method, read_only):
    def frames():
        buffer = memoryview(bytearray(4000))
        for width in range(8, 20):
            data = files.saved(files.picture(width, 8))
            buffer[: len(data)] = data
            yield (buffer.toreadonly() if read_only else buffer)[: len(data)]

    assert [result.width for result in getattr(detector, method)(frames())] == list(range(8, 20))


def test_a_late_call_raises_and_the_next_is_answered(detector):
    with pytest.raises(DetectError) as caught:
        detector.detect([JPEG] * 70, timeout=0)
    assert caught.value.code == "deadline_exceeded"
    assert detector.detect(JPEG, timeout=float("inf"))[0].detections


def test_results_outlive_it_and_cross_processes(tiny_model):
    with Detector(tiny_model, use_gpu="no") as detector:
        (result,) = detector.detect(JPEG, **EVERY_BOX)
        found = result.detections
        detector.detect([files.picture(50, 70)] * 4, **EVERY_BOX)
    assert found and result.detections == pickle.loads(pickle.dumps(result)).detections == found
    arrays = np.column_stack([result.class_ids, result.scores, result.boxes])
    assert np.array_equal(arrays, rows(found))


def test_on_the_cpu_one_call_uses_every_core(tiny_model, monkeypatch):
    cores, launch = 5, CpuBackend.launch
    monkeypatch.setattr(pipeline, "cpu_limit", lambda: cores)
    together = threading.Barrier(cores, timeout=PATIENCE)
    with Detector(tiny_model, use_gpu="no") as detector:
        monkeypatch.setattr(CpuBackend, "launch", lambda *how: (together.wait(), launch(*how))[1])
        assert all(result.detections for result in detector.detect([JPEG] * cores))


@pytest.mark.parametrize(
    "detector", ["no", pytest.param("yes", marks=pytest.mark.kernels)], indirect=True
)
def test_only_the_rows_that_are_read_travel_and_the_boxes_are_the_same(detector, monkeypatch):
    frames = [np.asarray(files.picture(701 + seed, 500 + 77 * seed, seed)) for seed in range(3)]
    turned = files.saved(files.picture(900, 600), "PNG", exif=files.exif(6))
    sources = [frames[0], JPEG, frames[1][..., ::-1], frames[2][..., 0], frames[2], turned]
    options = {"flip_vertical": True, "regions": {"a": (0, 0.1, 1, 0.6), "b": (0.2, 0.5, 1, 1)}}
    packed, real = [], intake.sampled_rows
    for given in {}, options:
        monkeypatch.setattr(intake, "sampled_rows", lambda *_: None)
        whole = detector.detect(sources, **given, **EVERY_BOX)
        monkeypatch.setattr(
            intake, "sampled_rows", lambda *a: packed.append(real(*a)) or packed[-1]
        )
        assert detector.detect(iter(sources), **given, **EVERY_BOX) == whole
        assert all(result.detections for result in whole)
    assert len(packed) == 8 and all(rows.size < 600_000 for rows in packed)
