"""The worker's loop: receive jobs, launch a batch, finish a batch."""

import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ssdserve.server.ipc.control import HEARTBEAT_SECONDS
from ssdserve.server.ipc.job import REPLY, WAKE, Job, Verdict, answer_jobs
from ssdserve.server.ipc.shared_memory import Mapping, map_shared
from ssdserve.server.system.keep_awake import KeepAwake, has_cores_to_spare
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Backend, PendingBatch
from ssdserve.server.worker.batcher import Batch, Batcher

_WAKES_A_READ = 256
_NAP_SECONDS = 0.0001  # between two looks at the GPU
_POLL_SECONDS = 0.001  # of a lone job's time in flight


@dataclass(eq=False)
class _Sender:
    """A front end, as the worker sees it."""

    channel: socket.socket
    arena: Mapping | None = None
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
        self._batcher = Batcher(backend.capacity, backend.room)
        self._pending: dict[Batch, tuple[PendingBatch, float]] = {}  # with when it was launched
        self._selector = selectors.DefaultSelector()
        self._senders: set[_Sender] = set()
        self._retired = False
        self._awake = KeepAwake()
        if self._awake.timer is not None:
            self.watch(self._awake.timer, self._awake.tick)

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
        with self._selector, closing(self._awake):
            while self._senders or not self._retired:
                self._receive()
                launched = self._launch()
                if not self._finish_what_is_done() and not launched and self._pending:
                    self._wait_for_gpu()

    def _receive(self) -> None:
        busy = self._pending or self._batcher
        for key, _ in self._selector.select(0 if busy else HEARTBEAT_SECONDS):
            key.data()
        if not self._pending:
            self._heartbeat()

    def _launch(self) -> bool:
        if not self._batcher:
            return False
        now = time.monotonic()
        if dropped := self._batcher.drop(lambda job: job.unwanted(now)):
            self._recorder.count("dropped_images", by=sum(job.item_count for job in dropped))
            _reply(dropped, Verdict.DROPPED)
        if (batch := self._batcher.take(list(self._pending))) is None:
            return False
        for job in batch.jobs:
            job.mark_started()
        try:
            self._pending[batch] = self._backend.launch(batch), now
        except MemoryError:
            _reply(batch.jobs, Verdict.OUT_OF_MEMORY)
        self._recorder.observe(len(batch.views), "batch_size")
        return True

    def _finish_what_is_done(self) -> bool:
        done = [batch for batch, (pending, _) in self._pending.items() if pending.done()]
        for batch in done:
            self._finish(batch)
        return bool(done)

    def _wait_for_gpu(self) -> None:
        """Deaf to the front ends meanwhile, so that their jobs cost no wake-up each."""
        batch, (_, launched) = next(iter(self._pending.items()))
        quick = time.monotonic() - launched < _POLL_SECONDS
        if not (quick and self._is_all_there_is(batch) and has_cores_to_spare()):
            time.sleep(_NAP_SECONDS)

    def _is_all_there_is(self, batch: Batch) -> bool:
        return len(batch.items) == len(self._pending) == 1 and not self._batcher

    def _finish(self, batch: Batch) -> None:
        idle, oldest = self._is_all_there_is(batch), batch is next(iter(self._pending))
        pending, launched = self._pending.pop(batch)
        try:
            answers = pending.finish()
        except MemoryError:
            _reply(batch.jobs, Verdict.OUT_OF_MEMORY)
            return
        answer_jobs(batch.jobs, answers.counts, answers.rows)
        seconds = answers.decode_seconds, answers.network_seconds
        _reply(batch.jobs, Verdict.DONE, idle, launched, *seconds)
        if idle:
            self._awake.answered()
        if oldest:  # batches that overtake a hung one are no sign of health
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

    def _queue_jobs(self, sender: _Sender, arena: Mapping, data: bytes) -> None:
        whole = len(data) - len(data) % WAKE.size
        sender.unread = data[whole:]
        for generation, offset, size, spilled in WAKE.iter_unpack(data[:whole]):
            memory, address = _map_and_close(sender.spills.popleft()) if spilled else arena
            job = Job(memory[offset : offset + size], address + offset, sender.channel)
            if job.generation != generation:
                raise RuntimeError("a front end reused a slot that it had handed over")
            self._batcher.add(job)

    def _disconnect(self, sender: _Sender) -> None:
        self._batcher.drop(lambda job: job.sender is sender.channel)
        for batch in list(self._pending):  # the GPU may still be reading its arena
            self._finish(batch)
        if sender.arena is not None:
            self._backend.detach(sender.arena)
        for descriptor in sender.spills:
            os.close(descriptor)
        self._selector.unregister(sender.channel)
        sender.channel.close()
        self._senders.remove(sender)


def _map_and_close(descriptor: int) -> Mapping:
    try:
        return map_shared(descriptor)
    finally:
        os.close(descriptor)


def _reply(
    jobs: list[Job],
    verdict: Verdict,
    idle: bool = False,
    launched: float = 0,
    decode: float = 0,
    network: float = 0,
) -> None:
    """One message for each front end."""
    messages: dict[socket.socket, bytes] = {}
    for job in jobs:
        reply = REPLY.pack(job.generation, verdict, idle, launched - job.sent, decode, network)
        messages[job.sender] = messages.get(job.sender, b"") + reply
    for channel, message in messages.items():
        try:
            channel.sendall(message)
        except ConnectionError:
            continue  # the front end died; the next read sees that
