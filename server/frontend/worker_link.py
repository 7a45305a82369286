"""A front end's connection to one worker."""

import asyncio
import itertools
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ssdserve.errors import DetectError, ErrorCode
from ssdserve.server.frontend.admission import Admission
from ssdserve.server.ipc.job import CANCELLED, HUGE_PIXELS, REPLY, STARTED, WAKE, JobWriter, Verdict
from ssdserve.server.ipc.shared_memory import SharedArena, Slot

# Few enough that their messages fit the socket's buffer, so neither side ever finds it full.
_MAX_JOBS = 192
# The worker takes its queues in turn, so no one of them may fill the way there.
_MAX_JOBS_A_QUEUE = 64
_COPY_IN_THREAD_BYTES = 16 << 20

_generations = itertools.count(1)


@dataclass(frozen=True)
class Finished:
    found: list[np.ndarray | None]
    queue_seconds: float
    decode_seconds: float
    network_seconds: float


# Told of a worker's death, with the jobs that it had in its hands: also those whose callers have
# left, since no caller outwaits a hang.
OnLost = Callable[[list[JobWriter]], None]


@dataclass(slots=True, eq=False)
class _Sent:
    job: JobWriter
    slot: Slot
    answer: asyncio.Future[Finished]
    queue: asyncio.Semaphore
    abandoned: bool = False


class WorkerLink:
    def __init__(
        self, channel: socket.socket, arena: SharedArena, admission: Admission, on_lost: OnLost
    ) -> None:
        self.alive = True
        self.load = 0  # the cost of the jobs that it has or is about to get
        self._admission = admission
        self._channel = channel
        self._arena = arena
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._room = asyncio.Semaphore(_MAX_JOBS)
        self._queues: defaultdict[tuple[int, bool], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_MAX_JOBS_A_QUEUE)
        )
        self._sent: dict[int, _Sent] = {}
        self._unread = b""
        self._closing = False
        channel.setblocking(False)
        self._loop.add_reader(channel, self._read)
        self._send(b"\0", arena.descriptor)

    async def run(self, job: JobWriter, model: int) -> Finished:
        huge = max([item.width * item.height for item in job.items]) > HUGE_PIXELS
        queue = self._queues[model, huge]
        self.load += job.cost
        try:
            sent = await self._hand_over(job, queue)
            try:
                return await sent.answer
            except asyncio.CancelledError:
                if sent.answer.cancelled() and sent in self._sent.values():
                    sent.slot.memory[CANCELLED] = sent.abandoned = True
                    self._admission.hold(0, job.size)  # until the worker lets go of the slot
                raise
        finally:
            self.load -= job.cost

    def close(self) -> None:
        """Hang up, once the worker has given every slot back."""
        self._closing = True
        if self.alive and not self._sent:
            self._hang_up()

    async def _hand_over(self, job: JobWriter, queue: asyncio.Semaphore) -> _Sent:
        await queue.acquire()
        try:
            await self._room.acquire()
        except asyncio.CancelledError:
            queue.release()
            raise
        generation = next(_generations)
        slot = None
        try:
            if job.size > _COPY_IN_THREAD_BYTES:
                # A file of its own, because a cancelled thread goes on writing.
                slot = self._arena.spill(job.size)
                await asyncio.to_thread(job.write, slot.memory, generation, time.monotonic())
            else:
                slot = self._arena.take(job.size)
                job.write(slot.memory, generation, time.monotonic())
            if not self.alive:
                raise _lost()
        except BaseException:
            self._room.release()
            queue.release()
            if slot is not None:
                self._arena.give_back(slot)
            raise
        sent = self._sent[generation] = _Sent(job, slot, self._loop.create_future(), queue)
        self._send(WAKE.pack(generation, slot.offset, job.size, slot.spill is not None), slot.spill)
        return sent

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
            else:
                self._lose()

    def _take_replies(self, data: bytes) -> None:
        whole = len(data) - len(data) % REPLY.size
        self._unread = data[whole:]
        for generation, verdict, *seconds in REPLY.iter_unpack(data[:whole]):
            self._settle(self._sent.pop(generation), verdict, seconds)
        if self._closing:
            self.close()

    def _settle(self, sent: _Sent, verdict: int, seconds: list[float]) -> None:
        if sent.answer.cancelled():
            pass
        elif verdict == Verdict.DONE:
            sent.answer.set_result(Finished(sent.job.read(sent.slot.memory), *seconds))
        elif verdict == Verdict.DROPPED:
            sent.answer.set_exception(expired())
        else:
            message = "the worker ran out of memory"
            sent.answer.set_exception(DetectError(ErrorCode.OUT_OF_MEMORY, message))
        self._free(sent)

    def _lose(self) -> None:
        self._hang_up()
        started = [sent.job for sent in self._sent.values() if sent.slot.memory[STARTED]]
        while self._sent:
            _, sent = self._sent.popitem()
            if not sent.answer.cancelled():
                sent.answer.set_exception(_lost())
            self._free(sent)
        self._on_lost(started)

    def _free(self, sent: _Sent) -> None:
        if sent.abandoned:
            self._admission.hold(0, -sent.job.size)
        self._arena.give_back(sent.slot)
        self._room.release()
        sent.queue.release()

    def _hang_up(self) -> None:
        self.alive = False
        self._loop.remove_reader(self._channel)
        self._channel.close()


def _lost() -> DetectError:
    return DetectError(ErrorCode.UNAVAILABLE, "the worker stopped and is being replaced")


def expired() -> DetectError:
    return DetectError(ErrorCode.DEADLINE_EXCEEDED, "the deadline passed before the work was done")
