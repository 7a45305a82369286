"""Each form of input and each option, in calls of three sizes, beside the files' bytes.

It looks for cliffs: a way of calling that is far slower than the others for no good reason.
"""

from collections.abc import Iterator
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np
import PIL.Image

from ssdserve.calls.methods import Caller
from ssdserve.client.sync import Client
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import Options
from ssdserve.scripts.bench.one_caller import Calls, files_of, large_call
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import ZONE, as_arrays
from ssdserve.scripts.local_server import local_server
from ssdserve.server.detector import Detector

_REGIONS = {"left": (0, 0, 0.5, 1), "right": (0.5, 0, 1, 1)}


def run(setup: Setup) -> Iterator[Row]:
    with Detector(setup.model, use_gpu=setup.use_gpu) as detector:
        yield from rows_of("Detector", detector, setup)
    with local_server(*setup.server_flags) as server, Client(server.address) as client:
        yield from rows_of("Client", client, setup)


def rows_of(name: str, caller: Caller, setup: Setup) -> Iterator[Row]:
    usual = Calls(caller.detect, files_of(setup.standard), 1)
    cases, seconds = _cases(caller, usual, setup), setup.seconds / 40
    for count in (1, 16, large_call(setup)) if setup.on_gpu else (1, large_call(setup)):
        peer = replace(usual, count=count).rate(seconds)
        yield Row(f"{name}, {count} a call, bytes", "images/s", peer)
        for case, calls in cases.items():
            rate = replace(calls, count=count).rate(seconds)
            yield Row(f"{name}, {count} a call, {case}", "images/s", rate, "bytes", peer)


def _cases(caller: Caller, usual: Calls, setup: Setup) -> dict[str, Calls]:
    def opened(files: list[bytes], **options: Any) -> Any:
        return caller.detect([PIL.Image.open(BytesIO(file)) for file in files], **options)

    def generated(frames: list[np.ndarray], **options: Any) -> Any:
        return caller.detect_iter(iter(frames), **options)

    arrays = as_arrays(setup.standard)
    own = [
        Image(file, options=Options(min_score=0.3 + index / 1000))
        for index, file in enumerate(usual.sources)
    ]
    return {
        "paths": replace(usual, sources=setup.standard),
        "Pillow images, just opened": replace(usual, method=opened),
        "Pillow images, loaded": replace(usual, sources=list(map(PIL.Image.fromarray, arrays))),
        "arrays": replace(usual, sources=arrays),
        "arrays from an iterator": replace(usual, sources=arrays, method=generated),
        "NV12": replace(usual, sources=list(map(_as_nv12, arrays))),
        "options for each image": replace(usual, sources=own),
        "a zone": replace(usual, options={"zones": {"door": ZONE}}),
        "2 regions": replace(usual, options={"regions": _REGIONS}),
        "2×2 tiles, 5 inputs": replace(usual, options={"tiles": (2, 2)}),
        "stream": replace(usual, method=caller.stream),
    }


def _as_nv12(pixels: np.ndarray) -> RawPixels:
    """In grey, whose luma is the green channel."""
    height, width = (side // 2 * 2 for side in pixels.shape[:2])
    chroma = np.full((height // 2, width), 128, np.uint8)
    return RawPixels.from_array(np.concatenate([pixels[:height, :width, 1], chroma]), "nv12")
