"""A job: images of one model and work class, laid out in a slot of shared memory for a worker.

    header | items | JPEG records | views | rules | thresholds | payloads | counts | rows

The front end writes all but the last two sections, then wakes the worker. The slot is the worker's
until it replies or dies; meanwhile the front end only ever sets the `cancelled` byte.
"""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ssdserve.native.copying import BYTES_A_HELPER, copy_spans
from ssdserve.native.spans import SPAN, spans_of
from ssdserve.server.ipc.items import ITEM, Item
from ssdserve.system.free_list import aligned

FLAGGED = -1  # an item's count when the worker would not vouch for its pixels

# cancelled, started, solo; model, work class, items, views, stride, bytes of a row; generation,
# cost; sent at, deadline; where the payloads and the counts begin; and the edges of the five
# sections from the items to the thresholds.
_HEADER = struct.Struct("=???5x 6i 2q 2d 2q 6q")
CANCELLED, STARTED = 0, 1  # their places in it
_ALIGNMENT = 64
_PADDING = 16 + _ALIGNMENT - 1  # the decoder may read 16 bytes past a file's end

# On the socket: to the worker, and back.
WAKE = struct.Struct("=QQQ?")  # generation, offset, size, whether a spill file comes with it
# generation, Verdict, whether the job was all that the worker had, and the seconds of queue,
# decode and network.
REPLY = struct.Struct("=Qi?fff")

_pack_item, _sampled_rows = ITEM.flat.pack, attrgetter("rows")


class Verdict(IntEnum):
    DONE = 0
    DROPPED = 1  # expired or cancelled before any work
    OUT_OF_MEMORY = 2


class JobTerms(NamedTuple):
    """What all jobs for one model have in common. A job of one item may exceed the bounds."""

    model: int
    row_bytes: int
    most_views: int
    most_cost: int  # of GPU workspace, in bytes
    most_bytes: int  # of payloads


class JobWriter:
    """The front end's side."""

    def __init__(
        self, items: Sequence[Item], terms: JobTerms, deadline: float, solo: bool = False
    ) -> None:
        """Takes the first of `items`, and as many after it as are of its work class and fit."""
        model, row_bytes, most_views, most_cost, most_bytes = terms
        work_class, offsets = items[0].work_class, [0]
        sections: tuple[list[bytes | bytearray], ...] = [], [], [], [], []
        described, records, views, rules, thresholds = sections
        at = cost = view_count = stride = 0
        for item in items:
            plan, rows = item.view_plan, item.rows
            size, rows_at = (len(item.payload), 0) if rows is None else (rows.size, rows.rows_at)
            more = size + item.scratch_bytes + plan.scratch_bytes
            if at and (
                item.work_class != work_class
                or view_count + plan.count > most_views
                or cost + more > most_cost
                or at + size > most_bytes
            ):
                break
            described.append(
                _pack_item(
                    item.source,
                    size,
                    at,
                    item.digest,
                    item.layout,
                    item.width,
                    item.height,
                    item.pitch,
                    rows_at,
                    plan.count,
                    plan.tiled,
                )
            )
            records.append(item.record)
            views.append(plan.views)
            rules.append(plan.rules)
            thresholds.append(plan.thresholds)
            offsets.append(at := at + (size + _PADDING & -_ALIGNMENT))
            cost, view_count = cost + more, view_count + plan.count
            if plan.stride > stride:
                stride = plan.stride
        self.items, self.cost, self.solo = items[: len(described)], cost, solo
        self.queue, self.row_bytes = (model, work_class), row_bytes
        self._sections, self._offsets = list(map(b"".join, sections)), offsets
        self._edges = list(accumulate(map(len, self._sections), initial=_HEADER.size))
        self._payloads_at = aligned(self._edges[-1])
        self._counts_at = self._payloads_at + at
        self._shape = model, work_class, len(described), view_count, stride, row_bytes
        self._deadline = deadline
        self.size = aligned(self._counts_at + len(described) * (4 + stride * row_bytes))

    def write(
        self,
        memory: memoryview,
        address: int,
        generation: int,
        now: float,
        bytes_a_helper: int = BYTES_A_HELPER,
    ) -> None:
        """Lets go of the payloads, unless the job runs solo."""
        terms = generation, self.cost, now, self._deadline, self._payloads_at, self._counts_at
        header = _HEADER.pack(False, False, self.solo, *self._shape, *terms, *self._edges)
        memory[: self._edges[-1]] = b"".join([header, *self._sections])
        copy_spans(*self._pieces(), address + self._payloads_at, bytes_a_helper)
        for item in () if self.solo else self.items:
            item.payload = None

    def _pieces(self) -> tuple[Any, Any]:
        """What to copy, and where among the payloads each piece goes."""
        whole = spans_of([item.payload for item in self.items])
        if not any(map(_sampled_rows, self.items)):
            return whole, array("q", self._offsets)
        spans, offsets = [], []
        for item, span, at in zip(
            self.items, SPAN.flat.iter_unpack(whole), self._offsets, strict=False
        ):
            spans.append(item.rows.spans(span[0]) if item.rows else [span])
            offsets.append(item.rows.offsets + at if item.rows else [at])
        return np.concatenate(spans), np.concatenate([*offsets, self._offsets[-1:]])

    def payload(self, memory: memoryview, place: int) -> bytes:
        """A copy of what `write` wrote for one item."""
        _, size, offset, *_ = ITEM.flat.unpack_from(memory, _HEADER.size + place * ITEM.size)
        return memory[self._payloads_at + offset :][:size].tobytes()

    def read(self, memory: memoryview) -> tuple[list[int], bytes, dict[int, bytes]]:
        """Each item's count of rows; all those rows; and by place, the files that were flagged."""
        rows_at = self._counts_at + 4 * len(self.items)
        counts, flagged = memory[self._counts_at : rows_at].cast("i").tolist(), {}
        if FLAGGED in counts:
            flagged = {i: self.payload(memory, i) for i, n in enumerate(counts) if n == FLAGGED}
        size = (sum(counts) - FLAGGED * len(flagged)) * self.row_bytes
        return counts, memory[rows_at : rows_at + size].tobytes(), flagged


class Job:
    """The worker's side."""

    def __init__(self, memory: memoryview, address: int, sender: Any) -> None:
        self.sender = sender  # to whom to reply
        self._memory = memory
        header = _HEADER.unpack_from(memory)
        self.solo, self.model, self.work_class, self.item_count, self.view_count = header[2:7]
        self.stride, self.row_bytes, self.generation, self.cost, self.sent = header[7:12]
        self._deadline, payloads_at, self._counts_at = header[12:15]
        self.sections = [memory[a:b] for a, b in pairwise(header[15:])]
        self.payloads = memory[payloads_at : self._counts_at]
        self.payloads_address = address + payloads_at

    def unwanted(self, now: float) -> bool:
        return now > self._deadline or bool(self._memory[CANCELLED])

    def mark_started(self) -> None:
        self._memory[STARTED] = 1

    def answer(self, counts_and_rows: bytes) -> None:
        self._memory[self._counts_at : self._counts_at + len(counts_and_rows)] = counts_and_rows


def answer_jobs(jobs: Sequence[Job], counts: np.ndarray, rows: np.ndarray) -> None:
    """Gives each job of a batch its part. `counts` is int32, and `rows` is uint8 with a line for
    each item, of which only the first `count` rows are filled."""
    row_bytes, data, first = jobs[0].row_bytes, rows.data.cast("B"), 0
    lines = zip(range(0, len(data), rows.shape[1]), counts.tolist(), strict=True)
    found = [data[at : at + count * row_bytes] if count > 0 else b"" for at, count in lines]
    counted = counts.data
    for job in jobs:
        end = first + job.item_count
        job.answer(b"".join([counted[first:end], *found[first:end]]))
        first = end
