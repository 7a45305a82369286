"""A front end's connection to one worker."""

import asyncio
import itertools
import socket
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.ipc.job import CANCELLED, REPLY, STARTED, WAKE, JobWriter, Verdict
from ssdserve.server.ipc.shared_memory import SharedArena, Slot
from ssdserve.server.system.keep_awake import KeepAwake
from ssdserve.system.threads import DaemonThreads

# Few enough that their messages fit the socket's buffer, so neither side ever finds it full.
_MAX_JOBS = 192
# The worker takes its queues in turn, so no one of them may fill the way there.
_MAX_JOBS_A_QUEUE = 64
_LONE_COPY_BYTES = 16 << 20
_QUICK_SECONDS = 0.001  # beside a longer job, such as any on the CPU, waking up costs nothing

_generations = itertools.count(1)


@dataclass(slots=True)
class Finished:
    counts: list[int]  # of each item's rows, or FLAGGED
    rows: bytes
    flagged: dict[int, bytes]  # files, by their places in the job
    queue_seconds: float
    decode_seconds: float
    network_seconds: float


OnEnd = Callable[[JobWriter, Finished | Exception], None]


@dataclass(frozen=True)
class LinkShares:
    """What all of a front end's links share."""

    arena: SharedArena
    admission: Admission
    # Told of a worker's death, with the payloads of each job that it had started and whether that
    # ran solo: also of those whose callers have left, since no caller outwaits a hang.
    on_lost: Callable[[list[tuple[list[bytes], bool]]], None]
    threaded_copy_bytes: int  # a larger job is written off the event loop
    copier: DaemonThreads  # one, so that jobs keep their order and few threads want the GIL
    awake: KeepAwake
    bytes_a_helper: int  # of a job, for each further thread that copies it


class WorkerLink:
    def __init__(self, channel: socket.socket, shares: LinkShares) -> None:
        self.alive = True
        self.load = 0  # the cost of the jobs that it has or is about to get
        self._channel = channel
        self._shares = shares
        self._loop = asyncio.get_running_loop()
        self._callers: dict[JobWriter, OnEnd] = {}  # of the jobs that are still wanted
        self._waiting: deque[JobWriter] = deque()  # for their turn
        self._slots: dict[JobWriter, Slot] = {}  # of those being written, or sent
        self._sent: dict[int, JobWriter] = {}  # by generation
        self._queues: dict[tuple[int, int], int] = defaultdict(int)
        self._unsent = self._unread = b""
        self._closing = False
        channel.setblocking(False)
        self._loop.add_reader(channel, self._read)
        self._send(b"\0", shares.arena.descriptor)

    def submit(self, job: JobWriter, on_end: OnEnd) -> None:
        """`on_end` is called later, once, unless the job is cancelled."""
        self._callers[job] = on_end
        self.load += job.cost
        if self._has_turn(job):
            self._write(job)
        else:
            self._waiting.append(job)

    def cancel(self, job: JobWriter) -> None:
        del self._callers[job]
        self.load -= job.cost
        if job in self._slots:
            self._slots[job].memory[CANCELLED] = 1
            self._shares.admission.hold(0, job.size)  # until the worker lets go of the slot
        elif job in self._waiting:
            self._waiting.remove(job)

    def close(self) -> None:
        """Hang up, once the worker has given every slot back."""
        self._closing = True
        if self.alive and not self._slots:
            self._hang_up()

    def _has_turn(self, job: JobWriter) -> bool:
        return len(self._slots) < _MAX_JOBS and self._queues[job.queue] < _MAX_JOBS_A_QUEUE

    def _write(self, job: JobWriter) -> None:
        try:
            slot = self._slots[job] = self._shares.arena.take(job.size)
        except OSError as error:
            self._loop.call_soon(self._end, job, error)
            return
        self._queues[job.queue] += 1
        generation = next(_generations)
        now, share = time.monotonic(), self._shares.bytes_a_helper
        write = partial(job.write, slot.memory, slot.address, generation, now, share)
        alone = len(self._slots) == 1  # then its caller waits, and another thread would only delay
        if job.size > (_LONE_COPY_BYTES if alone else self._shares.threaded_copy_bytes):
            writing = asyncio.wrap_future(self._shares.copier.submit(write))
            writing.add_done_callback(partial(self._written, job, generation))
        else:
            write()
            self._wake(job, generation, slot)

    def _written(self, job: JobWriter, generation: int, writing: asyncio.Future[None]) -> None:
        error = writing.exception()
        if self.alive and job in self._callers and error is None:
            self._wake(job, generation, self._slots[job])
        else:
            self._end(job, error if isinstance(error, Exception) else _lost())
            self._refill()

    def _wake(self, job: JobWriter, generation: int, slot: Slot) -> None:
        """A busy worker gets one message for all that this turn of the loop brings."""
        self._sent[generation] = job
        message = WAKE.pack(generation, slot.offset, job.size, slot.spill is not None)
        if slot.spill is not None or len(self._sent) == 1:
            self._flush()
            self._send(message, slot.spill)
        else:
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._unsent += message

    def _flush(self) -> None:
        if self._unsent and self.alive:
            self._send(self._unsent, None)
        self._unsent = b""

    def _send(self, message: bytes, descriptor: int | None) -> None:
        try:
            if descriptor is None:
                self._channel.sendall(message)
            else:
                socket.send_fds(self._channel, [message], [descriptor])
        except ConnectionError:
            return  # the worker died; the next read sees that

    def _read(self) -> None:
        """All that there is. If the worker died with a job unread, the socket is in error, and
        uvloop then calls its reader one last time: the end may lie behind some replies."""
        while self.alive:
            try:
                data = self._channel.recv(REPLY.size * _MAX_JOBS)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if data:
                self._take_replies(self._unread + data)
                if not self._sent:
                    return
            else:
                self._lose()

    def _take_replies(self, data: bytes) -> None:
        whole = len(data) - len(data) % REPLY.size
        self._unread = data[whole:]
        for generation, verdict, idle, queue, decode, network in REPLY.iter_unpack(data[:whole]):
            job = self._sent.pop(generation)
            if idle and decode + network < _QUICK_SECONDS:
                self._shares.awake.answered()
            if not verdict:
                answers = job.read(self._slots[job].memory)
                self._end(job, Finished(*answers, queue, decode, network))
            elif verdict == Verdict.DROPPED:
                self._end(job, expired())
            else:
                self._end(job, DetectError(ErrorCode.OUT_OF_MEMORY, "the worker ran out of memory"))
        self._refill()

    def _refill(self) -> None:
        for _ in range(len(self._waiting) if self.alive else 0):
            if self._has_turn(job := self._waiting.popleft()):
                self._write(job)
            else:
                self._waiting.append(job)
        if self._closing:
            self.close()

    def _lose(self) -> None:
        self._hang_up()
        started = [
            ([job.payload(memory, place) for place in range(len(job.items))], job.solo)
            for job in self._sent.values()
            if (memory := self._slots[job].memory)[STARTED]
        ]
        lost = [*self._sent.values(), *self._waiting]
        self._sent.clear()
        self._waiting.clear()
        for job in lost:
            self._end(job, _lost())
        self._shares.on_lost(started)

    def _end(self, job: JobWriter, outcome: Finished | Exception) -> None:
        on_end = self._callers.pop(job, None)
        if slot := self._slots.pop(job, None):
            self._shares.arena.give_back(slot)
            self._queues[job.queue] -= 1
            if on_end is None:
                self._shares.admission.hold(0, -job.size)
        if on_end is not None:
            self.load -= job.cost
            on_end(job, outcome)

    def _hang_up(self) -> None:
        self.alive = False
        self._loop.remove_reader(self._channel)
        with suppress(OSError):  # closing is not enough: a forked child may hold a copy
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()


def _lost() -> DetectError:
    return DetectError(ErrorCode.UNAVAILABLE, "the worker stopped and is being replaced")


def expired() -> DetectError:
    return DetectError(ErrorCode.DEADLINE_EXCEEDED, "the deadline passed before the work was done")
