"""Resizing on the GPU."""

from typing import Any

import cupy
import numpy as np

from ssdserve.gpu.kernels import Stream
from ssdserve.preprocess.operators import arguments
from ssdserve.preprocess.operators.arguments import Images, PerAxis, PerImage
from ssdserve.preprocess.operators.batch import DeviceImages, cupy_stream, upload
from ssdserve.preprocess.operators.filters import NO_BLUR, Gaussian
from ssdserve.preprocess.operators.launch_cache import Repeater
from ssdserve.preprocess.operators.resample import OUTPUT, RESAMPLING, plan_windows, resample
from ssdserve.schema.model_spec import ResizeSpec

_REPEATER = Repeater()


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
    settings = (size, filter, antialias, centres, fit, dtype)
    repeated = _REPEATER.repeat(settings, images, out, stream)
    if repeated is not None:
        return repeated
    with cupy_stream(stream, "resize") as stream:
        batch = DeviceImages.of(images)
        methods = arguments.methods_of(batch.form, filter, antialias, centres, fit)
        results = batch.results(arguments.resized_form(batch.form, dtype, size), out)
        if not len(batch.form):
            return results.arrays
        resampler = Resampler(batch, results, methods, [(NO_BLUR, NO_BLUR)])
        if batch.form.stacked and results.form.stacked:
            _REPEATER.first(settings, batch.arrays, results.arrays, resampler.start, stream)
        else:
            resampler.start(batch.addresses[0], results.addresses[0], stream)
        return results.arrays


class Resampler:
    """A batch's jobs, with addresses counted from those of its first image and first result."""

    def __init__(
        self,
        batch: DeviceImages,
        results: DeviceImages,
        methods: list[ResizeSpec],
        blurs: list[tuple[Gaussian, Gaussian]],
    ) -> None:
        source, result = batch.form, results.form
        item = result.dtype.itemsize
        jobs = np.zeros(len(source), RESAMPLING.dtype)
        jobs["source"], jobs["source_size"] = batch.addresses - batch.addresses[0], source.sizes
        jobs["source_stride"] = source.channels * source.dtype.itemsize
        jobs["source_stride"][:, 0] *= source.sizes[:, 1]
        jobs["canvas"], jobs["canvas_size"] = results.addresses - results.addresses[0], result.sizes
        jobs["canvas_pitch"] = result.sizes[:, 1] * (result.channels * item)
        jobs["target_origin"], jobs["target_size"] = arguments.targets_of(source, result, methods)
        self._scratch_bytes = plan_windows(jobs, methods, blurs)
        self._jobs = jobs.tobytes()
        self._source_type = source.dtype.type
        self._output = OUTPUT.pack(result.channels * item, item, result.channels, item, 0, 1, 0, 0)

    def start(self, source: int, target: int, stream: Stream) -> None:
        with stream:  # CuPy's pool lends the scratch again only to later work on it
            scratch = cupy.empty(self._scratch_bytes, np.uint8)
            jobs = np.frombuffer(bytearray(self._jobs), RESAMPLING.dtype)
            jobs["source"] += source
            jobs["canvas"] += target
            jobs["windows"] += scratch.data.ptr
            uploaded = upload(jobs)
            resample(jobs, uploaded.data.ptr, self._source_type, self._output, stream)
