"""Resizing on the GPU."""

from typing import Any

import cupy
import numpy as np

from ssdserve.kernels import Stream
from ssdserve.preprocess.operators import arguments
from ssdserve.preprocess.operators.arguments import Images, PerAxis, PerImage
from ssdserve.preprocess.operators.batch import Batch, cupy_stream, upload
from ssdserve.preprocess.operators.filters import NO_BLUR, Gaussian
from ssdserve.preprocess.operators.resample import OUTPUT, RESAMPLING, plan_windows, resample
from ssdserve.specs import ResizeSpec


def resize(
    images: Images,
    size: PerImage[PerAxis[int]],
    *,
    filter: PerImage[str] = "linear",
    antialias: PerImage[bool] = True,
    centres: PerImage[str] = "half_pixel",
    fit: PerImage[str] = "stretch",
    dtype: Any = None,
    out: Images | None = None,
    stream: Any = None,
) -> Images:
    """Resize to `size`, which is (height, width): as Pillow with `antialias`, as OpenCV without.

    One size for the whole batch gives one [N, H, W, C] array, and a list of sizes a list.
    """
    with cupy_stream(stream) as stream:
        batch = Batch.of(images)
        methods = arguments.methods_of(batch.form, filter, antialias, centres, fit)
        results = batch.results(arguments.resized_form(batch.form, dtype, size), out)
        if len(batch.form):
            resample_batch(batch, results, methods, [(NO_BLUR, NO_BLUR)], stream)
        return results.arrays


def resample_batch(
    batch: Batch,
    results: Batch,
    methods: list[ResizeSpec],
    blurs: list[tuple[Gaussian, Gaussian]],
    stream: Stream,
) -> None:
    """`stream` must be current, so that the scratch returns to its pool."""
    source, result = batch.form, results.form
    source_pixel = source.channels * source.dtype.itemsize
    item = result.dtype.itemsize
    jobs = np.zeros(len(source), RESAMPLING.dtype)
    jobs["source"], jobs["source_size"] = batch.addresses, source.sizes
    jobs["source_stride"] = source_pixel
    jobs["source_stride"][:, 0] *= source.sizes[:, 1]
    jobs["canvas"], jobs["canvas_size"] = results.addresses, result.sizes
    jobs["canvas_pitch"] = result.sizes[:, 1] * (result.channels * item)
    jobs["target_origin"], jobs["target_size"] = arguments.targets_of(source, result, methods)
    scratch = cupy.empty(plan_windows(jobs, methods, blurs), np.uint8)
    jobs["windows"] += scratch.data.ptr
    output = np.array(
        [(result.channels * item, item, result.channels, item, 0, 1, 0)], OUTPUT.dtype
    )
    uploaded = upload(jobs)
    resample(jobs, uploaded.data.ptr, source.dtype.type, output, stream)
