"""Black, flat and letterboxed frames, in which a wrong guess may never fall into step."""

import pytest
from PIL import Image

from tests.conftest import HAS_GPU
from tests.jpeg.harness import assert_exact
from tests.support.image_files import picture, saved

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
