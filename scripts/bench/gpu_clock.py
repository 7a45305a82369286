"""Times work by the GPU's clock."""

from collections.abc import Callable
from functools import partial

import cupy

from ssdserve.gpu.kernels import Stream

Enqueue = Callable[[], object]


def as_graph(enqueue: Enqueue, stream: Stream) -> Enqueue:
    """Replays the same work, with no time passing while Python prepares its launches."""
    stream.begin_capture()
    enqueue()
    return partial(stream.end_capture().launch, stream)


def microseconds(enqueue: Enqueue, stream: Stream, runs: int) -> float:
    """The mean of `runs` back to back, after one that keeps the card busy meanwhile."""
    enqueue()
    start = stream.record()
    for _ in range(runs):
        enqueue()
    end = stream.record()
    end.synchronize()
    return float(1000 * cupy.cuda.get_elapsed_time(start, end) / runs)
