"""Files to NumPy arrays. Arguments and results are those of the twin on the GPU."""

from typing import Any

import numpy as np

from ssdserve.preprocess.decoding.batch_form import batch_form
from ssdserve.preprocess.decoding.files import Files, OnError
from ssdserve.preprocess.network_input.cpu import host_input, turned
from ssdserve.preprocess.network_input.views import CORRECTIONS
from ssdserve.preprocess.operators.arguments import PerAxis


def decode_cpu(
    files: Any,
    size: PerAxis[int] | None = None,
    *,
    crop: Any = None,
    shorter_side: int | None = None,
    filter: str | None = None,
    antialias: bool | None = None,
    mean: Any = None,
    std: Any = None,
    layout: str | None = None,
    dtype: Any = None,
    allow_partial: bool = False,
    on_error: OnError = None,
) -> Any:
    """`decode` on the CPU."""
    given = Files(files, allow_partial, on_error)
    form = batch_form(
        len(given),
        size,
        crop=crop,
        shorter_side=shorter_side,
        filter=filter,
        antialias=antialias,
        mean=mean,
        std=std,
        layout=layout,
        dtype=dtype,
    )
    results: Any
    if form is None:
        results = [None] * len(given)
        for index, image in given.on_host(range(len(given))):
            results[index] = turned(image.pixels, *CORRECTIONS[image.orientation]).copy()
    else:
        results, rows = form.allocate(np.zeros, len(given))
        for index, image in given.on_host(range(len(given))):
            sizes = np.array([image.pixels.shape[1::-1]])
            (view,) = form.views([index], sizes, [image.orientation])
            levels = host_input(form.spec, image.pixels, view).transpose(1, 2, 0)
            rows[index] = np.rint(levels).clip(0, 255) if form.dtype == np.uint8 else levels
    given.report()
    return results
