"""The worker's loop: receive jobs, launch a batch, finish a batch."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ssdserve.server.ipc.control import HEARTBEAT_SECONDS
from ssdserve.server.ipc.job import REPLY, WAKE, Job, Verdict
from ssdserve.server.ipc.shared_memory import map_shared
from ssdserve.server.system.busy_poll import BusyPoll
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Backend, PendingBatch
from ssdserve.server.worker.batcher import Batch, Batcher

_WAKES_A_READ = 256


@dataclass(eq=False)
class _Sender:
    """A front end, as the worker sees it."""

    channel: socket.socket
    arena: np.ndarray | None = None
    unread: bytes = b""
    spills: deque[int] = field(default_factory=deque)


class Worker:
    def __init__(
        self, backend: Backend, recorder: MetricsRecorder, heartbeat: Callable[[], None]
    ) -> None:
        """`heartbeat` is called a few times a second, unless a batch hangs."""
        self._backend = backend
        self._recorder = recorder
        self._send_heartbeat = heartbeat
        self._next_heartbeat = 0.0
        self._busy_poll = BusyPoll()
        self._batcher = Batcher(backend.capacity)
        self._pending: deque[tuple[Batch, PendingBatch, float]] = deque()
        self._selector = selectors.DefaultSelector()
        self._senders: set[_Sender] = set()
        self._retired = False

    def watch(self, source: Any, on_readable: Callable[[], None]) -> None:
        self._selector.register(source, selectors.EVENT_READ, on_readable)

    def connect(self, channel: socket.socket) -> None:
        sender = _Sender(channel)
        self._senders.add(sender)
        self.watch(channel, lambda: self._read(sender))

    def retire(self) -> None:
        """Have `run` return once every front end has hung up."""
        self._retired = True

    def run(self) -> None:
        with self._selector:
            while self._senders or not self._retired:
                self._receive()
                self._launch()
                self._finish()

    def _receive(self) -> None:
        # Polling, not sleeping, while one batch is in flight: it may finish at any moment, and a
        # job that arrives meanwhile should start at once.
        busy = self._pending or self._batcher or self._busy_poll.polling
        for key, _ in self._selector.select(0 if busy else HEARTBEAT_SECONDS):
            key.data()
        if not self._pending:
            self._heartbeat()

    def _launch(self) -> None:
        if not self._batcher:
            return
        now = time.monotonic()
        for job in self._batcher.drop(lambda job: job.unwanted(now)):
            self._recorder.count("dropped_images", by=job.item_count)
            _reply(job, Verdict.DROPPED)
        if not self._batcher or self._must_finish():
            return
        batch = self._batcher.take()
        for job in batch.jobs:
            job.mark_started()
        try:
            self._pending.append((batch, self._backend.launch(batch), now))
        except MemoryError:
            for job in batch.jobs:
                _reply(job, Verdict.OUT_OF_MEMORY)
        self._recorder.observe(len(batch.views), "batch_size")

    def _finish(self) -> None:
        if self._pending and (self._must_finish() or self._pending[0][1].done()):
            self._finish_oldest()

    def _must_finish(self) -> bool:
        """Whether no further batch can start until one in flight has finished."""
        return bool(self._pending) and (
            len(self._pending) >= self._backend.capacity.depth
            or self._pending[0][0].alone
            or (bool(self._batcher) and self._batcher.next_runs_alone())
        )

    def _finish_oldest(self) -> None:
        batch, pending, launched = self._pending.popleft()
        answers = pending.finish()
        first = 0
        for job in batch.jobs:
            last = first + job.item_count
            job.answer(answers.counts[first:last], answers.rows[first:last])
            waited = launched - job.sent
            _reply(job, Verdict.DONE, waited, answers.decode_seconds, answers.network_seconds)
            first = last
        self._busy_poll.worked()
        self._heartbeat()

    def _heartbeat(self) -> None:
        if (now := time.monotonic()) >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            self._backend.take_readings()
            self._send_heartbeat()

    def _read(self, sender: _Sender) -> None:
        size = WAKE.size * _WAKES_A_READ if sender.arena is not None else 1
        try:
            data, descriptors, _, _ = socket.recv_fds(sender.channel, size, 1)
        except ConnectionError:
            data = b""
        if not data:
            self._disconnect(sender)
        elif sender.arena is None:  # the first byte brings the arena
            sender.arena = _map_and_close(descriptors[0])
            self._backend.attach(sender.arena)
        else:
            sender.spills.extend(descriptors)
            self._queue_jobs(sender, sender.arena, sender.unread + data)

    def _queue_jobs(self, sender: _Sender, arena: np.ndarray, data: bytes) -> None:
        whole = len(data) - len(data) % WAKE.size
        sender.unread = data[whole:]
        for generation, offset, size, spilled in WAKE.iter_unpack(data[:whole]):
            memory = _map_and_close(sender.spills.popleft()) if spilled else arena
            job = Job(memory[offset : offset + size], sender.channel)
            if job.generation != generation:
                raise RuntimeError("a front end reused a slot that it had handed over")
            self._batcher.add(job)

    def _disconnect(self, sender: _Sender) -> None:
        self._batcher.drop(lambda job: job.sender is sender.channel)
        while self._pending:  # the GPU may still be reading its arena
            self._finish_oldest()
        if sender.arena is not None:
            self._backend.detach(sender.arena)
        for descriptor in sender.spills:
            os.close(descriptor)
        self._selector.unregister(sender.channel)
        sender.channel.close()
        self._senders.remove(sender)


def _map_and_close(descriptor: int) -> np.ndarray:
    try:
        return map_shared(descriptor)
    finally:
        os.close(descriptor)


def _reply(
    job: Job, verdict: Verdict, queue: float = 0, decode: float = 0, network: float = 0
) -> None:
    try:
        job.sender.sendall(REPLY.pack(job.generation, verdict, queue, decode, network))
    except ConnectionError:
        return  # the front end died; the next read sees that
