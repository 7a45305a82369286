"""The worker's loop: receive jobs, launch a batch, land a batch."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ssdserve.server.backend import Backend, Flight
from ssdserve.server.batcher import Batch, Batcher
from ssdserve.server.jobs import REPLY, WAKE, Job, Verdict
from ssdserve.server.linger import Linger
from ssdserve.server.ring import map_shared
from ssdserve.server.tally import Tally

BEAT_SECONDS = 0.25
_WAKES_A_READ = 256


@dataclass(eq=False)
class _Sender:
    """A front end, as the worker sees it."""

    channel: socket.socket
    ring: np.ndarray | None = None
    unread: bytes = b""
    spills: deque[int] = field(default_factory=deque)


class Worker:
    def __init__(self, backend: Backend, tally: Tally, beat: Callable[[], None]) -> None:
        """`beat` is called a few times a second, unless a batch hangs."""
        self._backend = backend
        self._tally = tally
        self._beat = beat
        self._next_beat = 0.0
        self._linger = Linger()
        self._batcher = Batcher(backend.capacity)
        self._flights: deque[tuple[Batch, Flight, float]] = deque()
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
                self._land()

    def _receive(self) -> None:
        # Polling, not sleeping, while one batch is in flight: it may land at any moment, and a
        # job that arrives meanwhile should start at once.
        busy = self._flights or self._batcher or self._linger.polling
        for key, _ in self._selector.select(0 if busy else BEAT_SECONDS):
            key.data()
        if not self._flights:
            self._pulse()

    def _launch(self) -> None:
        if not self._batcher:
            return
        now = time.monotonic()
        for job in self._batcher.drop(lambda job: job.unwanted(now)):
            self._tally.count("dropped_images", by=job.item_count)
            _reply(job, Verdict.DROPPED)
        if not self._batcher or self._must_land():
            return
        batch = self._batcher.take()
        for job in batch.jobs:
            job.mark_started()
        try:
            self._flights.append((batch, self._backend.launch(batch), now))
        except MemoryError:
            for job in batch.jobs:
                _reply(job, Verdict.OUT_OF_MEMORY)
        self._tally.observe(len(batch.views), "batch_size")

    def _land(self) -> None:
        if self._flights and (self._must_land() or self._flights[0][1].done()):
            self._land_oldest()

    def _must_land(self) -> bool:
        """Whether no further batch can start until one in flight has landed."""
        return bool(self._flights) and (
            len(self._flights) >= self._backend.capacity.depth
            or self._flights[0][0].alone
            or (bool(self._batcher) and self._batcher.next_runs_alone())
        )

    def _land_oldest(self) -> None:
        batch, flight, launched = self._flights.popleft()
        answers = flight.land()
        first = 0
        for job in batch.jobs:
            last = first + job.item_count
            job.answer(answers.counts[first:last], answers.rows[first:last])
            waited = launched - job.sent
            _reply(job, Verdict.DONE, waited, answers.decode_seconds, answers.network_seconds)
            first = last
        self._linger.worked()
        self._pulse()

    def _pulse(self) -> None:
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + BEAT_SECONDS
            self._backend.take_readings()
            self._beat()

    def _read(self, sender: _Sender) -> None:
        size = WAKE.size * _WAKES_A_READ if sender.ring is not None else 1
        try:
            data, descriptors, _, _ = socket.recv_fds(sender.channel, size, 1)
        except ConnectionError:
            data = b""
        if not data:
            self._disconnect(sender)
        elif sender.ring is None:  # the first byte brings the ring
            sender.ring = _map_and_close(descriptors[0])
            self._backend.attach(sender.ring)
        else:
            sender.spills.extend(descriptors)
            self._queue_jobs(sender, sender.ring, sender.unread + data)

    def _queue_jobs(self, sender: _Sender, ring: np.ndarray, data: bytes) -> None:
        whole = len(data) - len(data) % WAKE.size
        sender.unread = data[whole:]
        for generation, offset, size, spilled in WAKE.iter_unpack(data[:whole]):
            memory = _map_and_close(sender.spills.popleft()) if spilled else ring
            job = Job(memory[offset : offset + size], sender.channel)
            if job.generation != generation:
                raise RuntimeError("a front end reused a slot that it had handed over")
            self._batcher.add(job)

    def _disconnect(self, sender: _Sender) -> None:
        self._batcher.drop(lambda job: job.sender is sender.channel)
        while self._flights:  # the GPU may still be reading its ring
            self._land_oldest()
        if sender.ring is not None:
            self._backend.detach(sender.ring)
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
