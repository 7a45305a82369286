"""An image that is ready for a worker, as the front end holds it and as the worker reads it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import msgspec

from ssdserve.gpu.structs import CStruct
from ssdserve.preprocess.network_input.sampled_rows import SampledRows

ENCODED = -1  # an item's layout when its payload is a JPEG file

ITEM = CStruct(
    "Item",
    source="u8",  # the address of pixels that are on the GPU already; their size is 0
    size="i8",
    offset="u8",  # among the job's payloads
    digest="u8",  # the key in the decoder cache; 0 bypasses it
    layout="i4",
    width="i4",  # as stored
    height="i4",
    pitch="i4",  # of pixels
    rows_at="i4",  # where they begin, if the payload is a packed frame of sampled_rows.py; else 0
    views="i4",
    tiled="i4",
)


class WorkClass(IntEnum):
    """Each has its own queue, so that slow images do not hold up quick ones."""

    USUAL = 0
    HUGE = 1
    PROGRESSIVE = 2
    LARGE_PROGRESSIVE = 3  # a progressive batch takes as long as its largest file


class ViewPlan(msgspec.Struct, frozen=True, gc=False):
    """One set of options applied to one image size and orientation. A view is one input of the
    network: the whole image, a region or a tile."""

    size: tuple[int, int]  # the upright width and height
    count: int  # of views
    views: bytes  # a VIEW for each
    rules: bytes  # a RULE for each
    thresholds: bytes  # for each view, a float32 for each score column
    stride: int  # the most rows that the kernels keep for the image
    tiled: bool
    scratch_bytes: int  # an upper bound on the GPU workspace that resizing takes


class Item(msgspec.Struct, gc=False):
    payload: Any  # the file or the pixels, in host memory
    view_plan: ViewPlan
    work_class: int
    width: int  # as stored
    height: int
    record: bytes | bytearray = b""  # describes a JPEG to its kernels
    scratch_bytes: int = 0  # an upper bound on the GPU workspace that decoding takes
    digest: int = 0
    layout: int = ENCODED
    pitch: int = 0
    rows: SampledRows | None = None  # of the pixels, if only those travel
    source: int = 0
    held: object = None  # the array that `source` points into
    # Whose image it is, and which of theirs.
    call: Any = None
    index: int = 0
    on_end: Callable[[], object] | None = None  # called once it has its answer or its error

    def as_sent(self) -> bytes | memoryview:
        """The payload as the worker gets it, which is what the quarantine knows it by."""
        return self.payload if self.rows is None else self.rows.packed(self.payload)
