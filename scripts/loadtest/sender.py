"""One process of the harness: its connections, and its share of each step's load."""

import asyncio
import gc
import math
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection
from operator import attrgetter

import uvloop
from google.protobuf.message import DecodeError

from ssdserve.client.connection import addresses_of
from ssdserve.errors import DetectError
from ssdserve.limits import MIB
from ssdserve.scripts.loadtest.checks import (
    WRONG_KINDS,
    Checker,
    KnownAnswers,
    PreparedRequest,
    requests_for,
)
from ssdserve.scripts.loadtest.links import GrpcLink, HttpLink
from ssdserve.scripts.loadtest.measurement import NOT_SENT, Progress, Samples
from ssdserve.scripts.loadtest.plan import Endpoint, Load
from ssdserve.scripts.loadtest.protocols import FORMATS, WireFormat
from ssdserve.server.system.malloc import keep_freed_memory

_PROGRESS_SECONDS = 0.25
_CONNECT_SECONDS = 5.0
_PAUSE_AFTER_FAILURE = 0.005  # a closed loop would otherwise spin on a dead server
_MAX_IN_FLIGHT, _MAX_BYTES_IN_FLIGHT = 10_000, 512 * MIB  # an open loop has no bound of its own
_in_flight = attrgetter("in_flight")


def run_sender(
    pipe: Connection, target: Endpoint, reference: KnownAnswers, connections: range
) -> None:
    """For each step: takes a Load, says it is ready, takes the start time, and reports."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    keep_freed_memory()
    with suppress(EOFError, ConnectionError):
        uvloop.run(_serve(pipe, target, reference, connections))
    os._exit(0)  # the parent has gone, and gRPC would wait for calls in flight


async def _serve(
    pipe: Connection, target: Endpoint, reference: KnownAnswers, connections: range
) -> None:
    addresses = addresses_of(target.address)
    wire = FORMATS[target.protocol](target.options, target.model)
    link = HttpLink if target.protocol == "http" else GrpcLink
    links = [link(target, addresses[number % len(addresses)], wire.path) for number in connections]
    await asyncio.wait(
        [asyncio.create_task(link.connect()) for link in links],
        timeout=_CONNECT_SECONDS,
    )
    checker = Checker(reference, wire)
    requests: list[PreparedRequest] = []
    while True:
        load = await asyncio.to_thread(pipe.recv)
        if not requests or len(requests[0].photos) != load.batch:
            requests = requests_for(reference, load.batch, wire)
            random.shuffle(requests)  # or every process would send the same photo at once
        gc.collect()
        gc.freeze()  # a full collection would show in the tail as the server's
        pipe.send(None)
        step = _LoadStep(load, pipe.recv(), links, requests, checker, wire)
        pipe.send(await step.run(pipe.send))


def poisson_times(rate: float, start: float, end: float) -> Iterator[float]:
    while (start := start + random.expovariate(rate)) < end:
        yield start


class _LoadStep:
    def __init__(
        self,
        load: Load,
        start: float,
        links: list[GrpcLink | HttpLink],
        requests: list[PreparedRequest],
        checker: Checker,
        wire: WireFormat,
    ) -> None:
        self._load, self._links, self._checker, self._wire = load, links, checker, wire
        self._requests = cycle(requests)
        self._room = min(_MAX_IN_FLIGHT, _MAX_BYTES_IN_FLIGHT // len(requests[0].payload) + 1)
        # time.monotonic is one clock for every process of a machine.
        self._start = start
        self._first = start + load.warmup
        self._last = self._first + load.seconds
        self._samples = Samples()
        self._answered = self._failed = 0

    async def run(self, report: Callable[[Progress], None]) -> Samples:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(report))
            if self._load.rate is None:
                for _ in range(self._load.concurrency):
                    tasks.create_task(self._closed_loop())
            else:
                await self._open_loop(self._load.rate / self._load.batch, tasks)
        for link in self._links:
            await link.end_stream()
        return self._samples

    async def _closed_loop(self) -> None:
        while True:
            if not await self._send(time.monotonic()):
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)
            if time.monotonic() >= self._last:
                return

    async def _open_loop(self, requests_a_second: float, tasks: asyncio.TaskGroup) -> None:
        """Arrivals are timed by a thread, since the event loop's timers round to a millisecond."""
        loop = asyncio.get_running_loop()

        def pace() -> None:
            for due in poisson_times(requests_a_second, self._start, self._last):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                elif wait < -self._load.seconds:
                    return  # a rate that no process could send; the lateness says so
                loop.call_soon_threadsafe(arrive, due)

        def arrive(due: float) -> None:
            if self._room:
                self._room -= 1
                tasks.create_task(self._send_arrival(due))
            else:
                self._record(due, time.monotonic(), [NOT_SENT] * self._load.batch)

        await asyncio.to_thread(pace)

    async def _send_arrival(self, due: float) -> None:
        if due >= self._first:
            self._samples.lateness.append(time.monotonic() - due)
        await self._send(due)
        self._room += 1

    async def _send(self, due: float) -> bool:
        request = next(self._requests)
        # Connections reach front ends unevenly; the least busy one keeps them all working.
        link = min(self._links, key=_in_flight)
        link.in_flight += 1
        try:
            payload = await (link.call_on_stream if self._load.stream else link.call)(
                request.payload
            )
            done = time.monotonic()
            body, stages = self._wire.split(payload)
            faults = self._checker.faults(request, body)
        except (DetectError, DecodeError, ValueError, KeyError) as error:
            kind = error.code.value if isinstance(error, DetectError) else "unparsable_reply"
            self._record(due, time.monotonic(), [kind] * self._load.batch)
            return False
        finally:
            link.in_flight -= 1
        if not faults and due >= self._first:
            self._samples.stages.extend(stages)
        self._record(due, done, faults)
        return not faults

    def _record(self, due: float, done: float, faults: list[str]) -> None:
        good = self._load.batch - len(faults)
        self._answered += good
        self._failed += len(faults)
        if self._first <= done < self._last:
            self._samples.images += good
        if due >= self._first:
            self._samples.latencies.append(math.inf if faults else done - due)
        if faults:  # warming up excuses a slow answer, never a wrong one
            self._samples.errors.update(f for f in faults if due >= self._first or f in WRONG_KINDS)

    async def _watch(self, report: Callable[[Progress], None]) -> None:
        await self._report_until(self._first, report)
        process, thread = time.process_time(), time.thread_time()
        await self._report_until(self._last, report)
        self._samples.cpu_seconds = time.process_time() - process
        self._samples.loop_seconds = time.thread_time() - thread

    async def _report_until(self, end: float, report: Callable[[Progress], None]) -> None:
        while (left := end - time.monotonic()) > 0.001:
            await asyncio.sleep(min(left, _PROGRESS_SECONDS))
            try:
                report(Progress(time.monotonic() - self._start, self._answered, self._failed))
            except ConnectionError:
                os._exit(0)  # the parent has gone; the pacing thread would go on sending
