"""A job: some images of one request, laid out in a slot of shared memory for a worker.

    header | items | JPEG records | views | rules | thresholds | payloads | counts | detections

The front end writes all but the last two, then wakes the worker. The slot is the worker's until
it replies or dies; meanwhile the front end only ever sets the `cancelled` byte.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ssdserve.free_list import aligned
from ssdserve.gpu.structs import CStruct
from ssdserve.models.descriptors import DETECTION, RULE
from ssdserve.options import Options
from ssdserve.preprocess.descriptors import VIEW

ENCODED = -1  # an item's layout when its payload is a JPEG file
FLAGGED = -1  # an item's count when the worker would not vouch for its pixels
HUGE_PIXELS = 16_000_000  # larger images queue apart from the rest

# cancelled, started, solo, generation, model, items, stride, cost, pixels of the largest image,
# sent at, deadline, and where the five descriptor sections and the payloads end.
_HEADER = struct.Struct("=??? Q III QQ dd 6Q")
CANCELLED, STARTED = 0, 1  # their places in the header

ITEM = CStruct(
    "Item",
    offset="u8",
    size="u8",
    digest="u8",
    layout="i4",
    width="i4",
    height="i4",
    views="i4",
    tiled="i8",
)

# On the socket: to the worker, and back.
WAKE = struct.Struct("=QQQ?")  # generation, offset, size, whether a spill file comes with it
REPLY = struct.Struct("=Qifff")  # generation, Verdict, seconds of queue, decode and network

_READ_AHEAD = 16  # the decoder may read this far past a file's end
_STAGE_SLACK = 4096  # of workspace an item, for descriptors and alignment


class Verdict(IntEnum):
    DONE = 0
    DROPPED = 1  # expired or cancelled before any work
    OUT_OF_MEMORY = 2


@dataclass(frozen=True, eq=False)
class Plan:
    """Checked options, with the model's defaults filled in."""

    options: Options
    thresholds: bytes  # float32, one a score column
    max_detections: int
    tiled: bool
    regions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ViewPlan:
    """A plan laid over an image of one size and orientation."""

    width: int  # upright
    height: int
    count: int  # of network inputs
    views: bytes
    rules: bytes
    scratch_bytes: int


@dataclass(slots=True)
class Item:
    """One image, ready for a worker."""

    index: int  # in its request
    payload: np.ndarray  # flat bytes: a JPEG file, or pixels
    layout: int
    width: int  # as stored
    height: int
    plan: Plan
    view_plan: ViewPlan
    jpeg_record: bytes = b""
    decoder_bytes: int = 0
    digest: int = 0  # of the payload, when the decoder cache is on
    partial: bool = False
    cost: int = field(init=False)  # an upper bound on the GPU workspace that it takes

    def __post_init__(self) -> None:
        rules = self.view_plan.count * (len(self.plan.thresholds) + RULE.size + VIEW.size)
        scratch = self.decoder_bytes + self.view_plan.scratch_bytes
        self.cost = len(self.payload) + scratch + rules + _STAGE_SLACK


class JobWriter:
    """The front end's side."""

    def __init__(self, items: Sequence[Item], model: int, deadline: float, solo: bool) -> None:
        self.items = items
        self.cost = sum(item.cost for item in items)
        self._model, self._deadline, self.solo = model, deadline, solo
        self._stride = max(item.plan.max_detections for item in items)
        self._offsets = [0, *accumulate(aligned(len(i.payload) + _READ_AHEAD) for i in items)]
        self._sections = [
            np.array(list(map(_item_record, items, self._offsets)), ITEM.dtype).tobytes(),
            b"".join([item.jpeg_record for item in items]),
            b"".join([item.view_plan.views for item in items]),
            b"".join([item.view_plan.rules for item in items]),
            b"".join([item.plan.thresholds * item.view_plan.count for item in items]),
        ]
        self._ends = list(accumulate(map(len, self._sections), initial=_HEADER.size))[1:]
        self._ends.append(aligned(self._ends[-1]) + self._offsets[-1])
        self.size = aligned(self._ends[-1] + len(items) * (4 + self._stride * DETECTION.size))

    def write(self, memory: np.ndarray, generation: int, now: float) -> None:
        largest = max(item.width * item.height for item in self.items)
        header = _HEADER.pack(
            *(False, False, self.solo, generation, self._model, len(self.items), self._stride),
            *(self.cost, largest, now, self._deadline, *self._ends),
        )
        memory.data[: self._ends[-2]] = b"".join([header, *self._sections])
        payloads = memory[aligned(self._ends[-2]) :]
        for item, offset in zip(self.items, self._offsets, strict=False):
            payloads[offset : offset + len(item.payload)] = item.payload

    def read(self, memory: np.ndarray) -> list[np.ndarray | None]:
        """Each item's detections, or None if it was flagged. They outlive the slot."""
        counts, rows = _answers(memory, self._ends[-1], len(self.items), self._stride)
        kept = rows[:, : max(0, counts.max()) * DETECTION.size].copy().view(DETECTION.dtype)
        return [None if n == FLAGGED else kept[i, :n] for i, n in enumerate(counts.tolist())]


class Job:
    """The worker's side."""

    def __init__(self, memory: np.ndarray, sender: Any) -> None:
        self.sender = sender  # the socket on which to reply
        self._memory = memory
        self._bytes = memory.data
        header = _HEADER.unpack_from(self._bytes)
        self.solo, self.generation, self.model, self.item_count, self.stride = header[2:7]
        self.cost, self.largest, self.sent, self._deadline = header[7:11]
        *ends, self._answers_at = header[11:]
        self.sections = [self._bytes[a:b] for a, b in pairwise([_HEADER.size, *ends])]
        self.view_count = len(self.sections[2]) // VIEW.size
        self.payloads = memory[aligned(ends[-1]) : self._answers_at]

    def unwanted(self, now: float) -> bool:
        return bool(self._bytes[CANCELLED]) or now > self._deadline

    def mark_started(self) -> None:
        self._bytes[STARTED] = 1

    def answer(self, counts: np.ndarray, rows: np.ndarray) -> None:
        """`rows` is uint8 [items, at least stride × DETECTION.size]."""
        my_counts, my_rows = _answers(self._memory, self._answers_at, self.item_count, self.stride)
        my_counts[:] = counts
        my_rows[:] = rows[:, : my_rows.shape[1]]


def _item_record(item: Item, offset: int) -> tuple[int, ...]:
    place = offset, len(item.payload), item.digest
    return *place, item.layout, item.width, item.height, item.view_plan.count, item.plan.tiled


def _answers(memory: np.ndarray, at: int, items: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    rows_at = at + 4 * items
    rows = memory[rows_at : rows_at + items * stride * DETECTION.size]
    return memory[at:rows_at].view(np.int32), rows.reshape(items, -1)
