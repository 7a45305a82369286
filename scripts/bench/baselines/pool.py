"""A peer's processes, started once and side by side, then timed in any number of cases."""

import multiprocessing
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any, Self

from ssdserve.errors import SetupError

# Built in each process: by the name of a case, a call that does one batch.
Steps = Mapping[str, Callable[[], object]]


class PeerPool:
    def __init__(self, builders: Sequence[Callable[[], Steps]]) -> None:
        """One process a builder. They start in the background."""
        context = multiprocessing.get_context("spawn")
        self._pipes: list[Connection] = []
        self._processes = []
        for build in builders:
            ours, theirs = context.Pipe()
            self._processes.append(context.Process(target=_work, args=(theirs, build), daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()

    def wait_until_ready(self) -> None:
        for pipe in self._pipes:
            _receive(pipe)

    def times(self, case: str, members: slice, warmup: float, seconds: float) -> list[list[float]]:
        """The seconds that each step took in each of these processes, all running at once."""
        first = time.monotonic() + warmup
        for pipe in self._pipes[members]:
            pipe.send((case, first, first + seconds))
        return [_receive(pipe) for pipe in self._pipes[members]]

    def steps_a_second(self, case: str, processes: int, warmup: float, seconds: float) -> float:
        times = self.times(case, slice(processes), warmup, seconds)
        return sum(len(steps) / sum(steps) for steps in times)


def _receive(pipe: Connection) -> Any:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise SetupError("a process of the peer failed; its error is above") from None


def _work(pipe: Connection, build: Callable[[], Steps]) -> None:
    steps = build()
    pipe.send(None)
    while True:
        try:
            case, first, last = pipe.recv()
        except EOFError:
            return
        while (now := time.monotonic()) < first:
            steps[case]()
        times: list[float] = []
        while now < last or not times:
            steps[case]()
            before, now = now, time.monotonic()
            times.append(now - before)
        pipe.send(times)
