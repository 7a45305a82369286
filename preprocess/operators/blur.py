"""Gaussian blur on the GPU."""

from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.gpu.kernels import Program
from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.operators import arguments
from ssdserve.preprocess.operators.arguments import Form, Images, PerAxis, PerImage
from ssdserve.preprocess.operators.batch import DeviceImages, cupy_stream, upload
from ssdserve.preprocess.operators.filters import Gaussian
from ssdserve.preprocess.operators.launch_cache import Repeater, one_launch
from ssdserve.preprocess.operators.resize import Resampler
from ssdserve.schema.model_spec import ResizeSpec

_RADIUS = 3  # blur.cu's; anything it does not take is a resampling that keeps the size
_BLUR = CStruct(
    "Blur",
    source="u8",
    target="u8",
    height="i4",
    width="i4",
    strip_rows="i4",
    down="4f4",  # weights from the centre outwards
    across="4f4",
)
_THREADS = 128
_GROUPS_A_BLOCK = 30 * _THREADS // 32
# A strip reads six rows more than it writes, so strips are as tall as leaves the card enough work.
_GROUPS_WANTED = 150_000
_STRIP_ROWS = (3, 28)
_PROGRAM = Program(Path(__file__).with_suffix(".cu"), [_BLUR], {"THREADS": _THREADS})
_REPEATER = Repeater()


def gaussian_blur(
    images: Images,
    sigma: PerImage[PerAxis[float]] = 0.0,
    *,
    window: PerImage[PerAxis[int]] = 0,
    dtype: Any = None,
    out: Images | None = None,
    stream: Any = None,
) -> Images:
    """Blur with reflect-101 borders. Of `sigma` and `window`, one left at 0 follows the other."""
    settings = (sigma, window, dtype)
    repeated = _REPEATER.repeat(settings, images, out, stream)
    if repeated is not None:
        return repeated
    with cupy_stream(stream, "gaussian_blur") as stream:
        batch = DeviceImages.of(images)
        form = batch.form
        blurs = arguments.blurs_of(form, sigma, window)
        results = batch.results(arguments.result_form(form, dtype), out)
        if not len(form):
            return results.arrays
        if not _has_own_kernel(form, results.form, blurs):
            resampler = Resampler(batch, results, [ResizeSpec("nearest")], blurs)
            resampler.start(batch.addresses[0], results.addresses[0], stream)
            return results.arrays
        jobs, grid = _jobs(form, blurs)
        aligned = not ((batch.addresses | results.addresses | form.sizes[:, 1]) & 3).any()
        if form.stacked and results.form.stacked and len(blurs) == 1 and aligned:
            start = one_launch(_PROGRAM, "blur_alike", grid, _THREADS, jobs[:1].tobytes())
            _REPEATER.first(settings, batch.arrays, results.arrays, start, stream, alignment=4)
        else:
            jobs["source"], jobs["target"] = batch.addresses, results.addresses
            _PROGRAM.launch("blur_each", grid, _THREADS, upload(jobs), stream=stream)
        return results.arrays


def _has_own_kernel(form: Form, result: Form, blurs: list[tuple[Gaussian, Gaussian]]) -> bool:
    rgb = form.channels == 3 and form.dtype == result.dtype == np.uint8
    narrow = all(axis.radius <= _RADIUS for blur in blurs for axis in blur)
    return rgb and narrow and form.sizes.min() > _RADIUS


def _jobs(form: Form, blurs: list[tuple[Gaussian, Gaussian]]) -> tuple[np.ndarray, tuple[int, int]]:
    jobs = np.zeros(len(form), _BLUR.dtype)
    jobs["height"], jobs["width"] = heights, widths = form.sizes.T
    halves = {axis: _half_window(axis) for axis in {axis for blur in blurs for axis in blur}}
    jobs["down"] = [halves[down] for down, _ in blurs]
    jobs["across"] = [halves[across] for _, across in blurs]
    groups = -(-widths // 4) + 2
    strips = -(-heights // np.clip((groups * heights).sum() // _GROUPS_WANTED, *_STRIP_ROWS))
    jobs["strip_rows"] = -(-heights // strips)
    return jobs, (-(-int((groups * strips).max()) // _GROUPS_A_BLOCK), len(jobs))


def _half_window(blur: Gaussian) -> np.ndarray:
    weights = np.zeros(_RADIUS + 1)
    weights[: blur.radius + 1] = blur.weights()[blur.radius :]
    return weights
