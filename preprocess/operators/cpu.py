"""The operators on NumPy arrays. Arguments and results are those of their twins on the GPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ssdserve.preprocess.operators import arguments
from ssdserve.preprocess.operators.arguments import Form, Images, PerAxis, PerImage, each
from ssdserve.preprocess.operators.host_resample import resample
from ssdserve.schema.model_spec import ResizeSpec


def resize_cpu(
    images: Images,
    size: PerImage[PerAxis[int]],
    *,
    filter: PerImage[str] = "linear",
    antialias: PerImage[bool] = True,
    centres: PerImage[str] = "half_pixel",
    fit: PerImage[str] = "stretch",
    dtype: Any = None,
) -> Images:
    """`resize` on the CPU."""
    images, form = _take(images)
    methods = arguments.methods_of(form, filter, antialias, centres, fit)
    result = arguments.resized_form(form, dtype, size)
    origins, sizes = arguments.targets_of(form, result, methods)

    def resized(index: int, method: ResizeSpec) -> np.ndarray:
        (top, left), (height, width) = origins[index], sizes[index].tolist()
        canvas = np.zeros((*result.sizes[index], form.channels), np.float32)
        canvas[top : top + height, left : left + width] = resample(
            images[index], height, width, method
        )
        return canvas

    return _collect(result, map(resized, range(len(form)), each(methods, len(form))))


def flip_cpu(
    images: Images, *, horizontal: PerImage[bool] = True, vertical: PerImage[bool] = False
) -> Images:
    """`flip` on the CPU."""
    images, form = _take(images)
    flips = each(arguments.flips_of(form, horizontal, vertical), len(form))
    flipped = (
        image[:: -1 if y else 1, :: -1 if x else 1]
        for image, (x, y) in zip(images, flips, strict=True)
    )
    return _collect(form, flipped)


def gaussian_blur_cpu(
    images: Images,
    sigma: PerImage[PerAxis[float]] = 0.0,
    *,
    window: PerImage[PerAxis[int]] = 0,
    dtype: Any = None,
) -> Images:
    """`gaussian_blur` on the CPU."""
    images, form = _take(images)
    blurs = each(arguments.blurs_of(form, sigma, window), len(form))
    blurred = (
        resample(image, image.shape[0], image.shape[1], ResizeSpec("nearest"), blur)
        for image, blur in zip(images, blurs, strict=True)
    )
    return _collect(arguments.result_form(form, dtype), blurred)


def _take(images: Images) -> tuple[Images, Form]:
    listed = isinstance(images, list | tuple)
    images = [_as_array(image) for image in images] if listed else _as_array(images)
    return images, arguments.form_of(images)


def _as_array(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"images must be NumPy or DLPack arrays, not {type(array).__name__}")
    return np.from_dlpack(array)


def _collect(form: Form, images: Iterable[np.ndarray]) -> Images:
    out = arguments.allocate(form, np.empty)
    for target, image in zip(out, images, strict=True):
        rounds = form.dtype == np.uint8 and image.dtype != np.uint8
        target[...] = np.rint(image).clip(0, 255) if rounds else image
    return out
