"""The processes that decode on the host, and AVIFs that understate their size."""

import asyncio
import os
import signal
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import Image

from ssdserve import DetectError, Detector
from ssdserve.limits import Limits
from ssdserve.preprocess.pillow import helper
from ssdserve.preprocess.pillow.decode import decode_on_host
from ssdserve.server.frontend import decoder_pool
from ssdserve.server.frontend.host_decoder import HostDecoder
from ssdserve.server.settings import PipelineSettings
from tests.server.protocols.scene import tagged_png
from tests.server.rig import PATIENCE, children, faulty_environment, is_gone, wait_until
from tests.support import image_files as files

PICTURE = files.picture()
AVIF = files.saved(PICTURE, "AVIF")


def understated(format, side, **settings):
    data = files.saved(Image.new("RGB", (side, side), "teal"), format, **settings)
    at = data.index(b"ispe") + 8
    return data[:at] + struct.pack(">II", 64, 64) + data[at + 8 :]


@pytest.fixture
def helpers():
    """Lists those that this test started. A Detector that other files share may have its own."""
    others = set(children(os.getpid(), helper.__name__))
    return lambda: [each for each in children(os.getpid(), helper.__name__) if each not in others]


@pytest.fixture
def decoder(helpers):
    """Decodes from any thread, with one process for small images."""

    async def decode(data):
        async with host.decoded(data) as image:
            return replace(image, pixels=image.pixels.copy())

    async def call(function, *arguments):
        return function(*arguments)

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(PATIENCE)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    host = run(call(HostDecoder, PipelineSettings(), 1))
    yield lambda data: run(decode(data))
    run(call(host.close))
    loop.call_soon_threadsafe(loop.stop)
    assert not helpers()


@pytest.fixture
def faults(tmp_path, monkeypatch):
    for name, value in faulty_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path


def test_it_gives_pillows_pixels_and_verdicts(decoder, helpers):
    large = PICTURE.resize((2000, 1500)).convert("RGBA")
    large.putalpha(large.convert("L"))
    for data in (
        files.saved(PICTURE.resize((1, 1)), "AVIF"),
        files.saved(large, "AVIF", subsampling="4:4:4", speed=10),
        files.saved(PICTURE, "AVIF", save_all=True, append_images=[PICTURE.rotate(90)] * 3),
    ):
        assert np.array_equal(decoder(data).pixels, decode_on_host(data, Limits(), False).pixels)
    assert decoder(files.saved(PICTURE, "AVIF", exif=files.exif(6))).orientation == 6
    with pytest.raises(DetectError, match="truncated"):
        decoder(AVIF[:-100])
    assert len(helpers()) == 2  # for small images, and for large ones


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped only there")
def test_an_understated_avif_is_refused_and_its_neighbours_answered(tiny_model, helpers):
    liar = understated("AVIF", 5000, speed=10, subsampling="4:4:4")
    assert decode_on_host(liar, Limits(max_pixels=5000), False).pixels.shape == (64, 64, 3)
    with Detector(tiny_model, use_gpu="no") as detector:
        before, bad, after = detector.detect([AVIF, liar, AVIF])
    assert bad.error.code == "corrupt_image"
    assert before.detections == after.detections != ()
    assert not helpers()


def test_a_file_that_crashes_pillow_ends_no_detector(tiny_model, faults):
    with Detector(tiny_model, use_gpu="no") as detector:
        before, bad, after = detector.detect(map(tagged_png, ["before", "fatal", "after"]))
    assert (bad.error.code, "crashed" in bad.error.message) == ("corrupt_image", True)
    assert before.detections == after.detections != []


def test_files_that_take_turns_in_the_shared_memory_keep_their_own_pixels(tiny_model):
    sizes = [(96, 64), (640, 480), (1483, 1483), (1484, 1483), (33, 700)]  # about a slot's size
    pictures = [files.picture(seed=n).resize(size) for n, size in enumerate(sizes)]
    saved = [files.saved(each, "BMP" if n % 2 else "TIFF") for n, each in enumerate(pictures)]
    order = np.random.default_rng(0).choice(5, 60, p=[0.45, 0.25, 0.05, 0.05, 0.2])
    with Detector(tiny_model, use_gpu="no") as detector:
        expected = [result.detections for result in detector.detect(pictures, min_score=0.05)]
        results = detector.detect([saved[n] for n in order], min_score=0.05)
    assert len({tuple(found) for found in expected}) == 5
    assert [result.detections for result in results] == [expected[n] for n in order]


def test_libheif_itself_refuses_an_understated_heic():
    pytest.importorskip("pillow_heif").register_heif_opener()
    with pytest.raises(DetectError, match="Security limit"):
        decode_on_host(understated("HEIF", 1024), Limits(), False)


@pytest.mark.parametrize(
    ("number", "code", "words"),
    [
        (signal.SIGPROF, "corrupt_image", "longer to decode"),
        (signal.SIGBUS, "corrupt_image", "crashed"),
        (signal.SIGKILL, "out_of_memory", "killed"),
    ],
)
def test_a_death_fails_one_image_only(decoder, helpers, faults, number, code, words):
    expected = decoder(AVIF).pixels
    (process,) = helpers()
    process.rlimit(psutil.RLIMIT_CORE, (0, 0))
    (faults / "hold").touch()
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(decoder, tagged_png("stall"))
        wait_until((faults / "stalled").exists)
        process.send_signal(number)
        assert (decoding.exception().code, words in decoding.exception().message) == (code, True)
    assert np.array_equal(decoder(AVIF).pixels, expected)


def test_idle_processes_end_but_for_one(tiny_model, helpers, monkeypatch):
    monkeypatch.setattr(decoder_pool, "_IDLE_SECONDS", 0)
    with Detector(tiny_model, use_gpu="no") as detector:
        for _ in range(2):
            assert all(result.detections for result in detector.detect([tagged_png("any")] * 4))
            wait_until(lambda: len(helpers()) == 1)


def test_it_outlasts_sigterm_and_a_death_between_images_costs_none(decoder, helpers):
    expected = decoder(AVIF).pixels
    (process,) = helpers()
    process.terminate()
    assert np.array_equal(decoder(AVIF).pixels, expected)
    assert helpers() == [process]
    process.kill()
    wait_until(lambda: is_gone(process))
    assert np.array_equal(decoder(AVIF).pixels, expected)


def test_sigterm_does_no_harm_while_it_loads(decoder, helpers, faults, monkeypatch):
    monkeypatch.setenv("FAULTS_LOADING", helper.__name__)
    with ThreadPoolExecutor(1) as thread:
        decoding = thread.submit(decoder, AVIF)
        wait_until((faults / "loading").exists)
        helpers()[0].terminate()
        (faults / "loading").unlink()
        assert np.array_equal(decoding.result().pixels, files.pillow_pixels(AVIF))
