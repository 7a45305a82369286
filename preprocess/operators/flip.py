"""Horizontal and vertical flips on the GPU."""

from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.gpu.kernels import Program
from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.operators.arguments import Form, Images, PerImage, flips_of
from ssdserve.preprocess.operators.batch import DeviceImages, cupy_stream, upload
from ssdserve.preprocess.operators.launch_cache import Repeater, one_launch

_FLIP = CStruct(
    "Flip",
    source="u8",
    target="u8",
    rows="u4",
    row_bytes="u4",
    pixel_bytes="u4",
    horizontal="i4",
    vertical="i4",
)
_THREADS = 256
_PROGRAM = Program(Path(__file__).with_suffix(".cu"), [_FLIP], {"THREADS": _THREADS})
_REPEATER = Repeater()


def flip(
    images: Images,
    *,
    horizontal: PerImage[bool] = True,
    vertical: PerImage[bool] = False,
    out: Images | None = None,
    stream: Any = None,
) -> Images:
    """Mirror left to right (`horizontal`) and top to bottom (`vertical`)."""
    settings = (horizontal, vertical)
    repeated = _REPEATER.repeat(settings, images, out, stream)
    if repeated is not None:
        return repeated
    with cupy_stream(stream, "flip") as stream:
        batch = DeviceImages.of(images)
        flips = flips_of(batch.form, horizontal, vertical)
        results = batch.results(batch.form, out)
        if not len(batch.form):
            return results.arrays
        jobs = _jobs(batch.form, flips)
        # A target that is not aligned starts up to 15 bytes into its first piece.
        size = int((jobs["rows"] * jobs["row_bytes"]).max()) + 15
        grid = (-(-size // (16 * _THREADS)), len(jobs))
        if batch.form.stacked and results.form.stacked and len(flips) == 1:
            start = one_launch(_PROGRAM, "flip_alike", grid, _THREADS, jobs[:1].tobytes())
            _REPEATER.first(settings, batch.arrays, results.arrays, start, stream)
        else:
            jobs["source"], jobs["target"] = batch.addresses, results.addresses
            _PROGRAM.launch("flip_each", grid, _THREADS, upload(jobs), stream=stream)
        return results.arrays


def _jobs(form: Form, flips: list[tuple[bool, bool]]) -> np.ndarray:
    jobs = np.zeros(len(form), _FLIP.dtype)
    jobs["horizontal"], jobs["vertical"] = horizontal, vertical = np.array(flips).T
    jobs["pixel_bytes"] = pixel_bytes = form.channels * form.dtype.itemsize
    heights, widths = form.sizes.T
    # Flipped both ways or neither, an image is one long row, and has no row ends to slow down at.
    jobs["rows"] = rows = np.where(horizontal == vertical, 1, heights)
    jobs["row_bytes"] = heights // rows * widths * pixel_bytes
    return jobs
