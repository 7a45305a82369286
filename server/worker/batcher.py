"""Gathers waiting jobs, from any callers, into batches."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from ssdserve.models.multibox.descriptors import RULE
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.server.ipc.items import ITEM, WorkClass
from ssdserve.server.ipc.job import Job
from ssdserve.server.ipc.pool_state import Capacity

_WORTH_A_LAUNCH_BYTES = 32 << 20  # of workspace: about 25 photos, or 7 camera frames


def is_progressive(work_class: int) -> bool:
    return work_class >= WorkClass.PROGRESSIVE


class Batch:
    """Jobs of one model and work class, with their descriptors joined into arrays."""

    def __init__(self, jobs: list[Job], alone: bool) -> None:
        self.jobs = jobs
        self.alone = alone
        first = jobs[0]
        self.model, self.work_class, self.row_bytes = first.model, first.work_class, first.row_bytes
        self.stride = max([job.stride for job in jobs])
        self.cost = sum([job.cost for job in jobs])
        parts = zip(*[job.sections for job in jobs], strict=True)
        items, self.records, views, rules, thresholds = map(bytearray().join, parts)
        self.items = np.frombuffer(items, ITEM.dtype)  # those that are ENCODED have a record
        self.views = np.frombuffer(views, VIEW.dtype)
        self.rules = np.frombuffer(rules, RULE.dtype)
        self.thresholds = np.frombuffer(thresholds, np.float32).reshape(len(self.views), -1)
        self.rules_and_thresholds = np.frombuffer(rules + thresholds, np.uint8)
        if len(self.items) > 1:
            self.views["picture"] = np.arange(len(self.items)).repeat(self.items["views"])

    def payloads(self) -> Iterator[memoryview]:
        spans = zip(self.items["offset"].tolist(), self.items["size"].tolist(), strict=True)
        for job in self.jobs:
            for _ in range(job.item_count):
                offset, size = next(spans)
                yield job.payloads[offset : offset + size]


class Batcher:
    """Queues take turns, one for each model and work class, so that none starves the rest."""

    def __init__(self, capacity: Capacity, room: Callable[[int], tuple[int, int]]) -> None:
        self._capacity = capacity
        self._room = room
        self._queues: dict[tuple[int, int], deque[Job]] = {}  # in turn order; none is empty

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: Job) -> None:
        self._queues.setdefault((job.model, job.work_class), deque()).append(job)

    def drop(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        dropped = [job for queue in self._queues.values() for job in queue if unwanted(job)]
        for job in dropped:
            key = job.model, job.work_class
            self._queues[key].remove(job)
            if not self._queues[key]:
                del self._queues[key]
        return dropped

    def take(self, in_flight: list[Batch]) -> Batch | None:
        """The next batch that can start now."""
        if in_flight and in_flight[0].alone:
            return None
        held = set()  # whether progressive: a job that waits for memory lets no such job past
        if any(not is_progressive(b.work_class) for b in in_flight) and not self._worth_a_launch():
            held.add(False)
        for key, queue in self._queues.items():
            if queue[0].solo or queue[0].cost > self._capacity.batch_bytes:
                return None if in_flight else Batch(self._take(key, 0, 0), alone=True)
            if (progressive := is_progressive(key[1])) not in held:
                views, size = self._room(key[1])
                if queue[0].cost <= size:
                    if key[1] == WorkClass.LARGE_PROGRESSIVE:
                        size //= 2  # it holds its memory long, and small files need some meanwhile
                    return Batch(self._take(key, views, size), alone=False)
                if views:
                    held.add(progressive)
        return None

    def _worth_a_launch(self) -> bool:
        """Beside a batch in flight. A launch costs the host the same whatever it holds, so a few
        images wait for that batch, and others join them. They never wait for an idle GPU."""
        views = cost = 0
        for (_, work_class), queue in self._queues.items():
            for job in () if is_progressive(work_class) else queue:
                views, cost = views + job.view_count, cost + job.cost
                if 2 * views >= self._capacity.batch_views or cost >= _WORTH_A_LAUNCH_BYTES:
                    return True
        return False

    def _take(self, key: tuple[int, int], views: int, size: int) -> list[Job]:
        """The first job, and as many more as fit."""
        queue = self._queues.pop(key)
        jobs: list[Job] = []
        while queue:
            views, size = views - queue[0].view_count, size - queue[0].cost
            if jobs and (views < 0 or size < 0 or queue[0].solo):
                self._queues[key] = queue
                break
            jobs.append(queue.popleft())
        return jobs
