"""Black, flat and letterboxed frames, in which a wrong guess may never fall into step."""

import numpy as np
import pytest
from PIL import Image

from ssdserve.limits import Limits
from ssdserve.preprocess.jpeg.header import parse_header
from tests.conftest import HAS_GPU
from tests.preprocess.jpeg.harness import assert_exact, kernel_pixels
from tests.preprocess.jpeg.writer import never_in_step
from tests.support.image_files import picture, pillow_pixels, saved

pytestmark = pytest.mark.kernels

WIDTH, HEIGHT = (1920, 1080) if HAS_GPU else (960, 360)


def framed(colour, *boxes):
    frame = Image.new("RGB", (WIDTH, HEIGHT), colour)
    for x, y, width, height in boxes:
        frame.paste(picture(width, height), (x, y))
    return frame


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:2:2", "4:4:4", "grey"])
def test_flat_frames(subsampling):
    frames = {
        "black": framed("black"),
        "white": framed("white"),
        "blue": framed((0, 0, 200)),
        "letterboxed": framed("black", (0, HEIGHT // 3, WIDTH, HEIGHT // 4)),
        "pillarboxed": framed("black", (WIDTH // 2, 0, 50, HEIGHT)),
        "timestamped": framed("black", (20, 20, 200, 24), (WIDTH - 90, HEIGHT - 40, 70, 20)),
    }
    files = {}
    for name, frame in frames.items():
        for settings in ({}, {"optimize": True}, {"restart_marker_rows": 7}):
            files[f"{name} {settings}"] = (
                saved(frame.convert("L"), **settings)
                if subsampling == "grey"
                else saved(frame, subsampling=subsampling, **settings)
            )
    assert_exact(files)


def test_a_stream_that_never_falls_into_step_is_walked_from_its_start():
    assert_exact({"three tiles": never_in_step(130)})


def test_a_long_one_is_left_to_pillow_so_that_it_cannot_hold_the_gpu():
    hostile, good = never_in_step(400), saved(picture())
    assert parse_header(hostile, Limits()) and pillow_pixels(hostile).shape == (3200, 3200, 3)
    flagged, neighbour = kernel_pixels([hostile, good])
    assert flagged is None
    assert np.array_equal(neighbour, pillow_pixels(good))
