"""Starts the sending processes once, and runs any number of steps on them."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any, Self, cast

from ssdserve.errors import SetupError
from ssdserve.scripts.loadtest.checks import KnownAnswers
from ssdserve.scripts.loadtest.measurement import Measurement, Progress, Samples
from ssdserve.scripts.loadtest.plan import Endpoint, Load
from ssdserve.scripts.loadtest.sender import run_sender
from ssdserve.system.cpu_limit import cpu_limit

# The kernel deals connections to a server's front ends by hash, so a few would fall unevenly.
CONNECTIONS = 96


def default_processes() -> int:
    return max(1, cpu_limit() // 3)


class Harness:
    def __init__(
        self, target: Endpoint, reference: KnownAnswers, processes: int, connections: int
    ) -> None:
        """`connections` is the total, and at least one a process."""
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self._pipes: list[Connection] = []
        self._processes = []
        first = 0
        for share in _shares(max(connections, processes), processes):
            ours, theirs = context.Pipe()
            arguments = (theirs, target, reference, range(first, first + share))
            self._processes.append(context.Process(target=run_sender, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)
            first += share

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()

    def run(self, load: Load, watch: Callable[[Progress], None] = lambda _: None) -> Measurement:
        count = len(self._pipes)
        # Independent Poisson streams add up to a Poisson stream.
        rate = None if load.rate is None else load.rate / count
        for pipe, share in zip(self._pipes, _shares(load.concurrency, count), strict=True):
            pipe.send(replace(load, concurrency=share, rate=rate))
        for pipe in self._pipes:
            _receive(pipe)
        start = time.monotonic()
        for pipe in self._pipes:
            pipe.send(start)

        latest: dict[Connection, Progress] = {}
        finished: dict[Connection, Samples] = {}
        while running := [pipe for pipe in self._pipes if pipe not in finished]:
            for pipe in cast(list[Connection], wait(running)):
                message = _receive(pipe)
                if isinstance(message, Samples):
                    finished[pipe] = message
                    continue
                latest[pipe] = message
                seconds, images, errors = zip(*latest.values(), strict=True)
                watch(Progress(sum(seconds) / len(seconds), sum(images), sum(errors)))
        return Measurement.of(load, list(finished.values()))


def _shares(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise SetupError("a harness process died; perhaps the photos outgrew its memory") from None
