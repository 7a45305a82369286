"""Good throughput at three times the peak, beside that peak. One front end, so that the harness
has the cores to swamp it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from ssdserve.limits import MIB
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import measure
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.loadtest.harness import Harness
from ssdserve.scripts.loadtest.measurement import Progress
from ssdserve.scripts.loadtest.plan import Endpoint, Load
from ssdserve.scripts.loadtest.reference import take_reference
from ssdserve.scripts.local_server import local_server
from ssdserve.scripts.output.terminal import note
from ssdserve.system.cpu_limit import cpu_limit

_TIMES = 3
_WARMUP = 1.0  # in which the queues fill
_TILED = OPTIONS | {"tiles": (8, 8)}
# What limits the server, the options, and (images a request, requests in flight at the peak).
_CASES = (
    ("the front end", OPTIONS, ((1, 32), (4, 24), (16, 16), (64, 6))),
    ("the GPU", _TILED, ((8, 8),)),
)
_CPU_CASES = (("the workers", OPTIONS, ((4, 8),)),)


def run(setup: Setup) -> Iterator[Row]:
    senders, warmup = max(1, cpu_limit() // 2), min(setup.seconds / 2, _WARMUP)
    with local_server(*setup.server_flags, "--frontends", "1") as up:
        processes = psutil.Process(up.pid).children()
        for limit, options, loads in _CASES if setup.on_gpu else _CPU_CASES:
            target = Endpoint(up.address, options=options)
            reference = take_reference(target, setup.standard, note)
            with Harness(target, reference, senders, 2 * senders) as harness:
                for batch, concurrency in loads:
                    load = Load(concurrency, None, batch, False, setup.seconds, warmup)
                    case = f"At {_TIMES}× the peak, batch {batch}, bound by {limit}"
                    yield overload_row(case, harness, load, processes)


def overload_row(
    case: str, harness: Harness, load: Load, processes: Sequence[psutil.Process]
) -> Row:
    """`load` is a closed loop that reaches the peak."""
    peak = measure(
        harness, replace(load, seconds=load.seconds / 2, warmup=load.warmup / 2)
    ).images_per_second
    peak = max(peak, 1 / load.seconds)  # a flood needs a rate, however slow the server
    memory: dict[int, int] = {}  # MiB, by the second

    def watch(progress: Progress) -> None:
        if (second := int(progress.seconds)) not in memory:
            memory[second] = sum(process.memory_info().rss for process in processes) // MIB

    flood = Load(0, _TIMES * peak, load.batch, False, load.seconds, load.warmup)
    step = measure(harness, flood, watch)
    details = [f"refused: {dict(step.errors)}", f"MiB each second: {list(memory.values())}"]
    details += filter(None, [step.harness_limit])
    return Row(case, "images/s", step.images_per_second, "the peak", peak, "; ".join(details))
