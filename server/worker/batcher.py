"""Gathers waiting jobs, from any callers, into batches. It never waits for more."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from ssdserve.models.descriptors import RULE
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.jpeg.header import JPEG
from ssdserve.server.ipc.job import HUGE_PIXELS, ITEM, Job
from ssdserve.server.ipc.pool_state import Capacity


class Batch:
    """Jobs of one model, with their descriptors joined into arrays."""

    def __init__(self, jobs: list[Job], alone: bool) -> None:
        self.jobs = jobs
        self.alone = alone
        self.model = jobs[0].model
        self.stride = max(job.stride for job in jobs)
        parts = zip(*[job.sections for job in jobs], strict=True)
        items, jpegs, views, rules, thresholds = map(bytearray().join, parts)
        self.items = np.frombuffer(items, ITEM.dtype)
        self.jpegs = np.frombuffer(jpegs, JPEG.dtype)  # one for each ENCODED item
        self.views = np.frombuffer(views, VIEW.dtype)
        self.rules = np.frombuffer(rules, RULE.dtype)
        self.thresholds = np.frombuffer(thresholds, np.float32).reshape(len(self.views), -1)
        self.rules_and_thresholds = np.frombuffer(rules + thresholds, np.uint8)
        if len(self.items) > 1:
            self.views["picture"] = np.arange(len(self.items)).repeat(self.items["views"])

    def payloads(self) -> Iterator[np.ndarray]:
        spans = zip(self.items["offset"].tolist(), self.items["size"].tolist(), strict=True)
        for job in self.jobs:
            for _ in range(job.item_count):
                offset, size = next(spans)
                yield job.payloads[offset : offset + size]


class Batcher:
    """Queues take turns: one a model, and one more for its huge images, so that neither a busy
    model nor a run of huge images starves the rest."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._queues: dict[tuple[int, bool], deque[Job]] = {}  # in turn order; none is empty

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, job: Job) -> None:
        self._queues.setdefault((job.model, job.largest > HUGE_PIXELS), deque()).append(job)

    def drop(self, unwanted: Callable[[Job], bool]) -> list[Job]:
        dropped = [job for queue in self._queues.values() for job in queue if unwanted(job)]
        for job in dropped:
            key = job.model, job.largest > HUGE_PIXELS
            self._queues[key].remove(job)
            if not self._queues[key]:
                del self._queues[key]
        return dropped

    def next_runs_alone(self) -> bool:
        return self._runs_alone(next(iter(self._queues.values()))[0])

    def take(self) -> Batch:
        key = next(iter(self._queues))
        queue = self._queues.pop(key)
        jobs = [queue.popleft()]
        alone = self._runs_alone(jobs[0])
        views, cost = jobs[0].view_count, jobs[0].cost
        while queue and not alone and not queue[0].solo:
            views += queue[0].view_count
            cost += queue[0].cost
            if views > self._capacity.batch_views or cost > self._capacity.batch_bytes:
                break
            jobs.append(queue.popleft())
        if queue:
            self._queues[key] = queue
        return Batch(jobs, alone)

    def _runs_alone(self, job: Job) -> bool:
        return job.solo or job.cost > self._capacity.batch_bytes
