"""Files to device arrays: JPEGs through the kernels, and the rest through the host's decoders."""

from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import Stream
from ssdserve.gpu.workspace import ALIGNMENT, PoolWorkspace, Workspace
from ssdserve.native.copying import copying
from ssdserve.native.spans import SPAN, spans_of
from ssdserve.preprocess.decoding.batch_form import batch_form
from ssdserve.preprocess.decoding.files import LIMITS, Files, OnError
from ssdserve.preprocess.decoding.results import Results
from ssdserve.preprocess.descriptors import PICTURE, Layout
from ssdserve.preprocess.jpeg.driver import PinnedRun, decode_jpegs, upload
from ssdserve.preprocess.jpeg.header import RECORDS, Kind, header_arrays
from ssdserve.preprocess.operators.arguments import PerAxis
from ssdserve.preprocess.operators.batch import cupy_stream
from ssdserve.system.free_list import aligned

# What is on the GPU at a time, unless one file is more.
_ROUND_FILES, _ROUND_BYTES, _ROUND_SCRATCH = 512, 128 << 20, 1 << 30
_STAGING_BYTES = 2 << 20  # for a round's descriptors
# A round goes in parts, each on a stream of its own: one is decoded while the next crosses the bus.
# Progressive files go first and together, since a few take as long as many.
_PART_FILES = {Kind.PROGRESSIVE: _ROUND_FILES, Kind.SEQUENTIAL: 64}
_STREAMS = 4
_HOST_IMAGES = 16


def decode(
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
    stream: Any = None,
) -> Any:
    """Paths or bytes to upright RGB on the GPU: a list of uint8 [H, W, 3] arrays.

    With a `size`, which is (height, width), each is cropped, resized and normalised into one array.
    A bad file raises DecodeError, or is passed to `on_error` and leaves None, or zeros.
    """
    with cupy_stream(stream, "decode") as stream:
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
        results = Results(form, len(given))
        spans = spans_of(given.contents)
        headers, records = header_arrays(spans, LIMITS)
        places = np.frombuffer(spans, SPAN.dtype)
        taken = (headers["kind"] == Kind.SEQUENTIAL) | (headers["kind"] == Kind.PROGRESSIVE)
        left = np.flatnonzero(~taken).tolist()
        for indexes in _rounds(np.flatnonzero(taken), places["size"], headers["scratch_bytes"]):
            left += _through_kernels(indexes, places, headers, records, results, stream)
        _through_host(given, sorted(left), results, stream)
        results.blank(list(given.errors), stream)
    given.report()
    return results.arrays


def _rounds(indexes: np.ndarray, sizes: np.ndarray, scratch: np.ndarray) -> Iterator[np.ndarray]:
    while len(some := indexes[:_ROUND_FILES]):
        fit = (sizes[some].cumsum() <= _ROUND_BYTES) & (scratch[some].cumsum() <= _ROUND_SCRATCH)
        count = max(int(np.count_nonzero(fit)), 1)
        yield indexes[:count]
        indexes = indexes[count:]


def _through_kernels(
    indexes: np.ndarray,
    places: np.ndarray,
    headers: np.ndarray,
    records: np.ndarray,
    results: Results,
    stream: Stream,
) -> list[int]:
    """Gives the files that the kernels flagged."""
    parts = [
        (kind, alike[first : first + most])
        for kind, most in _PART_FILES.items()
        for alike in [indexes[headers["kind"][indexes] == kind]]
        for first in range(0, len(alike), most)
    ]
    order = np.concatenate([part for _, part in parts])
    spans, edges = places[order], np.zeros(len(order) + 1, np.uint64)
    edges[1:] = ((spans["size"] + 31) & ~15).cumsum()  # as a PinnedRun has them
    pinned = cupy.cuda.alloc_pinned_memory(int(edges[-1]))
    lanes, decoded, first = _streams(runtime.getDevice())[: len(parts)], [], 0
    with copying(spans, edges, pinned.ptr) as wait_for_bytes:
        size = int(edges[-1]) + ALIGNMENT * len(parts) + int(headers["scratch_bytes"][order].sum())
        workspace = Workspace(cupy.empty(_rounded_up(size), np.uint8), _STAGING_BYTES)
        for_results = PoolWorkspace(_STAGING_BYTES)
        # Memory from the pool is free only once the stream's earlier work is done.
        started = stream.record(cupy.cuda.Event(disable_timing=True))
        try:
            for (kind, part), lane in zip(parts, cycle(lanes)):
                offsets, first = edges[first : first + len(part)], first + len(part)
                start, end = int(offsets[0]), int(edges[first])
                described = records[part, : RECORDS[kind].size].tobytes()
                lane.wait_event(started)
                wait_for_bytes(end)
                run = PinnedRun(pinned.ptr + start, end - start, len(part))
                files = upload([run], offsets - start, workspace, lane)
                decoded.append(decode_jpegs(kind, described, files, workspace, lane))
            for lane in lanes:
                stream.wait_event(lane.record(cupy.cuda.Event(disable_timing=True)))
            joined = b"".join([each.pictures.tobytes() for each in decoded])
            pictures = np.frombuffer(joined, PICTURE.dtype)
            results.write(order, pictures, headers["orientation"][order], for_results, stream)
        finally:
            for each in (*lanes, stream):
                each.synchronize()
    flagged: list[int] = order[np.concatenate([each.flags for each in decoded]) != 0].tolist()
    return flagged


def _rounded_up(size: int) -> int:
    """By a quarter at most. CuPy's pool keeps a block for each size that is the largest so far."""
    return aligned(size, 1 << size.bit_length() - 3)


def _through_host(given: Files, indexes: list[int], results: Results, stream: Stream) -> None:
    images = given.on_host(indexes)
    while some := dict(islice(images, _HOST_IMAGES)):
        workspace = PoolWorkspace(_STAGING_BYTES)
        arrays = [cupy.asarray(image.pixels) for image in some.values()]
        pictures = np.zeros(len(some), PICTURE.dtype)
        pictures["plane"][:, 0] = [array.data.ptr for array in arrays]
        pictures["height"], pictures["width"], _ = np.array([array.shape for array in arrays]).T
        pictures["pitch"][:, 0], pictures["layout"] = 3 * pictures["width"], Layout.RGB
        orientations = np.array([image.orientation for image in some.values()])
        try:
            results.write(np.array(list(some)), pictures, orientations, workspace, stream)
        finally:
            stream.synchronize()


@cache
def _streams(device: int) -> list[Stream]:
    """On the current device, whose number is `device`."""
    return [cupy.cuda.Stream(non_blocking=True) for _ in range(_STREAMS)]
