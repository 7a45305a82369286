"""Images that are ready for a worker, as columns: no object is made for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ssdserve.gpu.structs import CStruct
from ssdserve.options import Options
from ssdserve.schema.rows import Classes, row_dtype

ENCODED = -1  # an item's layout when its payload is a JPEG file

ITEM = CStruct(
    "Item",
    source="u8",  # where the front end has the payload; with a size of 0, an address on the GPU
    size="i8",
    record="u8",  # where the front end has a JPEG's record
    record_bytes="i8",
    scratch_bytes="i8",  # an upper bound on the GPU workspace that decoding takes
    digest="u8",  # the key in the decoder cache; 0 passes it by
    layout="i4",
    width="i4",  # as stored
    height="i4",
    pitch="i4",  # of pixels
    work_class="i4",
    # Set as its job is written.
    views="i4",
    tiled="i8",
    offset="u8",  # among the payloads
)
# A ViewPlan, for C.
VIEWING = CStruct(
    "Viewing",
    address="u8",  # of its views, rules and thresholds, end to end
    sizes="3i8",
    scratch_bytes="i8",
    count="i4",
    stride="i4",
    tiled="i8",
)


class WorkClass(IntEnum):
    """Each queues apart, so that slow images hold up no quick ones."""

    USUAL = 0
    HUGE = 1
    PROGRESSIVE = 2
    LARGE_PROGRESSIVE = 3  # a progressive batch takes as long as its largest file


class RowTable:
    """What the numbers in a row stand for, under one model and one set of options."""

    def __init__(self, classes: Classes, keypoints: int, regions: Sequence[str]) -> None:
        self.classes, self.regions = classes, regions
        self.dtype = row_dtype(keypoints)
        self.row_bytes = self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Plan:
    """Checked options, with the model's defaults filled in."""

    options: Options
    thresholds: bytes  # float32, one a score column
    stride: int  # the most rows that the kernels keep of an image
    tiled: bool
    zoned: bool
    table: RowTable


@dataclass(frozen=True, slots=True)
class ViewPlan:
    """A plan laid over an image of one size and orientation."""

    plan: Plan
    width: int  # upright
    height: int
    viewing: bytes  # a VIEWING
    records: bytes  # which that points to


@dataclass(slots=True)
class Items:
    indexes: Sequence[int]  # in their request
    payloads: list[Any]  # what each has in host memory
    view_plans: list[ViewPlan]
    described: bytes  # an ITEM each
    held: object = None  # whatever else those point to: records, and arrays on the GPU

    def at(self, places: Sequence[int]) -> "Items":
        size, described = ITEM.size, self.described
        return Items(
            [self.indexes[place] for place in places],
            [self.payloads[place] for place in places],
            [self.view_plans[place] for place in places],
            b"".join([described[place * size : (place + 1) * size] for place in places]),
            self.held,
        )

    def between(self, first: int, end: int) -> "Items":
        return Items(
            self.indexes[first:end],
            self.payloads[first:end],
            self.view_plans[first:end],
            self.described[first * ITEM.size : end * ITEM.size],
            self.held,
        )
