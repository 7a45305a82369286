"""A job: some images of one request, laid out in a slot of shared memory for a worker.

    header | items | JPEG records | views | rules | thresholds | payloads | sizes | detections

The front end writes all but the last two, then wakes the worker. The slot is the worker's until
it replies or dies; meanwhile the front end only ever sets the `cancelled` byte.
"""

import struct
from collections.abc import Iterable
from enum import IntEnum
from io import BytesIO
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from ssdserve.gpu.structs import CStruct
from ssdserve.native.library import Library
from ssdserve.server.ipc.items import ITEM, VIEWING, Items

FLAGGED = -1  # an item's count when the worker would not vouch for its pixels

# A job's header is its state and then its shape. The state: cancelled, started, solo, model,
# generation, bytes of a row, sent at, and deadline.
_STATE = struct.Struct("???xI Q Q dd")
CANCELLED, STARTED = 0, 1  # their places in it
_SHAPE = CStruct(
    "Shape",
    work_class="i8",
    count="i8",
    views="i8",
    stride="i8",
    cost="i8",  # an upper bound on the GPU workspace that it takes
    size="i8",
    payloads_at="i8",
    answers_at="i8",
    edges="6i8",  # of the five sections of descriptors
)
_HEADER = struct.Struct(_STATE.format + _SHAPE.flat.format)

# On the socket: to the worker, and back.
WAKE = struct.Struct("=QQQ?")  # generation, offset, size, whether a spill file comes with it
# generation, Verdict, whether the job was all that the worker had, and the seconds of queue,
# decode and network.
REPLY = struct.Struct("=Qi?fff")

_FEW_BYTES = 1 << 20
_LIBRARY = Library(
    Path(__file__).with_suffix(".c"),
    [ITEM, VIEWING, _SHAPE],
    {"FLAGGED": FLAGGED, "HEADER_BYTES": _HEADER.size},
)
_measure_job = _LIBRARY.function("measure_job", "ppiiiiip", brief=True)
_write_job = _LIBRARY.function("write_job", "pppp")
_write_small_job = _LIBRARY.function("write_job", "pppp", brief=True)
_pack_answers = _LIBRARY.function("pack_answers", "pippii", brief=True)
_viewing = attrgetter("viewing")

Bounds = tuple[int, int, int]  # the most views, cost and bytes of payloads that a job has


class Verdict(IntEnum):
    DONE = 0
    DROPPED = 1  # expired or cancelled before any work
    OUT_OF_MEMORY = 2


class JobWriter:
    """The front end's side."""

    def __init__(
        self, items: Items, bounds: Bounds, model: int, deadline: float, solo: bool = False
    ) -> None:
        """Takes the first of `items`, and as many after it as are of its work class and fit."""
        views, offered = bounds[0], len(items.indexes)
        viewings = b"".join(map(_viewing, items.view_plans[:views]))
        row_bytes = items.view_plans[0].plan.table.row_bytes
        shape = bytes(_SHAPE.size)  # nobody has seen it yet, so C may fill it
        _measure_job(items.described, viewings, min(offered, views), *bounds, row_bytes, shape)
        work_class, count, _, _, self.cost, self.size, *places = _SHAPE.flat.unpack(shape)
        self.items = items if count == offered else items.between(0, count)
        self.count, self.solo, self.queue = count, solo, (model, work_class)
        self._viewings, self._shape, self._places = viewings, shape, places
        self._row_bytes, self._deadline = row_bytes, deadline

    def write(self, memory: memoryview, address: int, generation: int, now: float) -> None:
        """Lets go of the payloads, unless it runs solo."""
        state = False, False, self.solo, self.queue[0], generation, self._row_bytes
        _STATE.pack_into(memory, 0, *state, now, self._deadline)
        write = _write_small_job if self.size < _FEW_BYTES else _write_job
        write(self._shape, self.items.described, self._viewings, address)
        if not self.solo:
            self.items.payloads = []

    def payloads(self, memory: memoryview, places: Iterable[int]) -> list[bytes]:
        """Copies of what `write` wrote."""
        payloads_at, _, items_at, *_ = self._places
        items = np.frombuffer(memory, ITEM.dtype, self.count, items_at)[list(places)]
        spans = zip((payloads_at + items["offset"]).tolist(), items["size"].tolist(), strict=True)
        return [memory[start : start + size].tobytes() for start, size in spans]

    def read(self, memory: memoryview) -> tuple[list[bytes], dict[int, bytes]]:
        """Each item's rows; and by place, the files of those that were flagged instead."""
        rows_at = self._places[1] + 4 * self.count
        sizes, flagged = memory[self._places[1] : rows_at].cast("i").tolist(), {}
        if FLAGGED in sizes:
            places = [place for place, size in enumerate(sizes) if size == FLAGGED]
            flagged = dict(zip(places, self.payloads(memory, places), strict=True))
            sizes = [max(size, 0) for size in sizes]
        rows = BytesIO(memory[rows_at : rows_at + sum(sizes)])
        return list(map(rows.read, sizes)), flagged


class Job:
    """The worker's side."""

    def __init__(self, memory: memoryview, address: int, sender: Any) -> None:
        self.sender = sender  # to whom to reply
        self._memory = memory
        header = _HEADER.unpack_from(memory)
        self.solo, self.model, self.generation, self.row_bytes = header[2:6]
        self.sent, self._deadline, self.work_class, self.item_count = header[6:10]
        self.view_count, self.stride, self.cost, _, payloads_at, answers_at = header[10:16]
        self.sections = [memory[a:b] for a, b in pairwise(header[16:])]
        self.payloads = memory[payloads_at:answers_at]
        self.payloads_address, self._answers_address = address + payloads_at, address + answers_at

    def unwanted(self, now: float) -> bool:
        return now > self._deadline or bool(self._memory[CANCELLED])

    def mark_started(self) -> None:
        self._memory[STARTED] = 1

    def answer(self, counts: int, rows: int, pitch: int) -> None:
        """From the addresses of its first item's int32 count and rows."""
        _pack_answers(self._answers_address, self.item_count, counts, rows, pitch, self.row_bytes)
