"""A job: some images of one request, laid out in a slot of shared memory for a worker.

    header | items | JPEG records | views | rules | thresholds | payloads | sizes | detections

The front end writes all but the last two, then wakes the worker. The slot is the worker's until
it replies or dies; meanwhile the front end only ever sets the `cancelled` byte.
"""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ssdserve.free_list import aligned
from ssdserve.gpu.structs import CStruct
from ssdserve.native import Library
from ssdserve.options import Options
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.rows import RowTable
from ssdserve.spans import SPAN, spans_of

ENCODED = -1  # an item's layout when its payload is a JPEG file
FLAGGED = -1  # an item's count when the worker would not vouch for its pixels

# cancelled, started, solo, work class, generation, model, items, stride, bytes of a row, cost,
# sent at, deadline, and where the five descriptor sections and the payloads end.
_HEADER = struct.Struct("=???B4x Q IIII Q dd 6Q")
CANCELLED, STARTED = 0, 1  # their places in the header

ITEM = CStruct(
    "Item",
    source="u8",  # where the front end has the payload; with a size of 0, an address on the GPU
    offset="u8",  # among the payloads
    size="u8",
    digest="u8",  # the key in the decoder cache; 0 passes it by
    layout="i4",
    width="i4",
    height="i4",
    pitch="i4",  # of pixels
    views="i4",
    tiled="i4",
)

# On the socket: to the worker, and back.
WAKE = struct.Struct("=QQQ?")  # generation, offset, size, whether a spill file comes with it
# generation, Verdict, whether the job was all that the worker had, and the seconds of queue,
# decode and network.
REPLY = struct.Struct("=Qi?fff")

_FEW_BYTES = 1 << 20
_READ_AHEAD = 16  # the decoder may read this far past a file's end

_LIBRARY = Library(Path(__file__).with_suffix(".c"), [ITEM], {"FLAGGED": FLAGGED})
_copy_payloads = _LIBRARY.function("copy_payloads", "pip")
_copy_few_payloads = _LIBRARY.function("copy_payloads", "pip", brief=True)
_pack_answers = _LIBRARY.function("pack_answers", "pippii", brief=True)


class Verdict(IntEnum):
    DONE = 0
    DROPPED = 1  # expired or cancelled before any work
    OUT_OF_MEMORY = 2


class WorkClass(IntEnum):
    """Each queues apart, so that slow images hold up no quick ones."""

    USUAL = 0
    HUGE = 1
    PROGRESSIVE = 2
    LARGE_PROGRESSIVE = 3  # a progressive batch takes as long as its largest file


@dataclass(frozen=True, eq=False)
class Plan:
    """Checked options, with the model's defaults filled in."""

    options: Options
    thresholds: bytes  # float32, one a score column
    stride: int  # the most rows that the kernels keep of an image
    tiled: bool
    table: RowTable


@dataclass(frozen=True, slots=True)
class ViewPlan:
    """A plan laid over an image of one size and orientation."""

    plan: Plan
    width: int  # upright
    height: int
    count: int  # of network inputs
    views: bytes
    rules: bytes
    thresholds: bytes
    scratch_bytes: int


class Item(msgspec.Struct, gc=False):
    """One image, ready for a worker."""

    index: int  # in its request
    payload: Any  # the buffer or device array at `source`
    source: int
    size: int
    layout: int
    width: int  # as stored
    height: int
    view_plan: ViewPlan
    work_class: int
    cost: int  # an upper bound on the GPU workspace that it takes
    record: bytes | bytearray = b""  # a JPEG's
    digest: int = 0
    pitch: int = 0


class JobWriter:
    """The front end's side. The items are of one work class."""

    def __init__(self, items: Sequence[Item], model: int, deadline: float, solo: bool) -> None:
        self.items, self.solo, self.queue = items, solo, (model, items[0].work_class)
        sections: list[list[Any]] = [[], [], [], [], []]
        described, records, views, rules, thresholds = sections
        offset = cost = stride = 0
        pack = ITEM.flat.pack
        for item in items:
            view_plan, size = item.view_plan, item.size
            plan = view_plan.plan
            shape = item.layout, item.width, item.height, item.pitch, view_plan.count, plan.tiled
            described.append(pack(item.source, offset, size, item.digest, *shape))
            records.append(item.record)
            views.append(view_plan.views)
            rules.append(view_plan.rules)
            thresholds.append(view_plan.thresholds)
            offset += (size + _READ_AHEAD + 63) & -64
            cost += item.cost
            if plan.stride > stride:
                stride = plan.stride
        self.cost, row_bytes = cost, plan.table.dtype.itemsize
        self._sections = list(map(b"".join, sections))
        _, *ends = accumulate(map(len, self._sections), initial=_HEADER.size)
        self._payloads_at = aligned(ends[-1])
        self._answers_at = self._payloads_at + offset
        self._shape = model, len(items), stride, row_bytes, cost
        self._tail = deadline, *ends, self._answers_at
        self.size = aligned(self._answers_at + len(items) * (4 + stride * row_bytes))

    def write(self, memory: memoryview, address: int, generation: int, now: float) -> None:
        state = False, False, self.solo, self.queue[1], generation
        head = b"".join([_HEADER.pack(*state, *self._shape, now, *self._tail), *self._sections])
        memory[: len(head)] = head
        copy = _copy_few_payloads if self.size < _FEW_BYTES else _copy_payloads
        copy(self._sections[0], len(self.items), address + self._payloads_at)
        for item in () if self.solo else self.items:
            if item.size:
                item.payload = None

    def take_back(self, memory: memoryview, places: Iterable[int]) -> None:
        """Gives these items their payloads again, which `write` took from them."""
        offsets = np.frombuffer(self._sections[0], ITEM.dtype)["offset"]
        for place in places:
            if (item := self.items[place]).payload is None:
                start = self._payloads_at + int(offsets[place])
                item.payload = memory[start : start + item.size].tobytes()
                item.source, _ = SPAN.flat.unpack(spans_of([item.payload]))

    def read(self, memory: memoryview) -> list[bytes | None]:
        """Each item's rows, or None if it was flagged."""
        at = self._answers_at + 4 * len(self.items)
        found: list[bytes | None] = []
        for size in memory[self._answers_at : at].cast("i"):
            found.append(None if size == FLAGGED else memory[at : (at := at + size)].tobytes())
        if None in found:
            self.take_back(memory, [place for place, rows in enumerate(found) if rows is None])
        return found


class Job:
    """The worker's side."""

    def __init__(self, memory: memoryview, address: int, sender: Any) -> None:
        self.sender = sender  # to whom to reply
        self._memory = memory
        header = _HEADER.unpack_from(memory)
        self.solo, self.work_class, self.generation, self.model, self.item_count = header[2:7]
        self.stride, self.row_bytes, self.cost, self.sent, self._deadline = header[7:12]
        *ends, answers_at = header[12:]
        self.sections = [memory[a:b] for a, b in pairwise([_HEADER.size, *ends])]
        self.view_count = (ends[2] - ends[1]) // VIEW.size
        payloads_at = aligned(ends[-1])
        self.payloads = memory[payloads_at:answers_at]
        self.payloads_address, self._answers_address = address + payloads_at, address + answers_at

    def unwanted(self, now: float) -> bool:
        return now > self._deadline or bool(self._memory[CANCELLED])

    def mark_started(self) -> None:
        self._memory[STARTED] = 1

    def answer(self, counts: int, rows: int, pitch: int) -> None:
        """From the addresses of its first item's int32 count and rows."""
        _pack_answers(self._answers_address, self.item_count, counts, rows, pitch, self.row_bytes)
