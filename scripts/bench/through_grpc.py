"""Measures a server with the load harness."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from ssdserve.client.connection import Security
from ssdserve.errors import SetupError
from ssdserve.scripts.bench.baselines import dali
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.loadtest.harness import CONNECTIONS, Harness, default_processes
from ssdserve.scripts.loadtest.measurement import Measurement, Progress
from ssdserve.scripts.loadtest.plan import Endpoint, Load
from ssdserve.scripts.loadtest.reference import take_reference
from ssdserve.scripts.output.terminal import note
from ssdserve.server.telemetry.recorder import STAGES

MAX_P99_MS = 50
_REQUEST_BYTES = 2_000_000  # smaller requests cost more an image, and larger ones lengthen the tail
_CONCURRENCIES = (1, 10, 30, 45, 60, 80)
_WARMUP = 0.2


def harness_for(
    address: str, photos: Sequence[Path], processes: int = 0, security: Security | None = None
) -> Harness:
    target = Endpoint(address, security or Security(), options=OPTIONS)
    reference = take_reference(target, photos, note)
    return Harness(target, reference, processes or default_processes(), processes or CONNECTIONS)


def streamed(photos: Sequence[Path], concurrency: int, seconds: float) -> Load:
    batch = _REQUEST_BYTES * len(photos) // sum(path.stat().st_size for path in photos)
    return Load(concurrency, None, min(max(batch, 1), 32), True, seconds, _WARMUP)


def in_flight(setup: Setup) -> int:
    """Requests enough to keep a server busy."""
    return 72 if setup.on_gpu else 4


def unary(setup: Setup, batch: int, seconds: float) -> Load:
    return Load(in_flight(setup), None, batch, False, seconds, 2 * _WARMUP)


def measure(
    harness: Harness, load: Load, watch: Callable[[Progress], None] = lambda _: None
) -> Measurement:
    step = harness.run(load, watch)
    stages = ", ".join(f"{name} {ms:.2f}" for name, ms in zip(STAGES, step.stages, strict=True))
    note(f"{step.images_per_second:,.0f} images/s: {describe(step)}; server ms: {stages}")
    if step.wrong_images:
        raise SetupError(f"the server gave wrong answers: {dict(step.errors)}")
    return step


def measure_cpu(
    harness: Harness, load: Load, processes: Sequence[psutil.Process]
) -> tuple[Measurement, float]:
    """Also gives the CPU seconds that `processes` spent on each image."""
    if load.warmup:
        harness.run(replace(load, seconds=load.warmup, warmup=0))
    before = cpu_seconds(processes)
    step = measure(harness, replace(load, warmup=0))
    return step, (cpu_seconds(processes) - before) / (step.requests * load.batch)


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def beside_dali(cases: Mapping[str, tuple[float, Sequence[Path]]], setup: Setup) -> Iterator[Row]:
    """`cases` has our rate and its photos."""
    workloads = {case: photos for case, (_, photos) in cases.items()}
    has_peer = setup.on_gpu and dali.available()
    theirs = dali.best_rates(workloads, setup.seconds / 4) if has_peer else {}
    for case, (rate, _) in cases.items():
        if case in theirs:
            best, setting = theirs[case]
            yield Row(case, "images/s", rate, f"DALI, decoding and resizing ({setting})", best)
        else:
            yield Row(case, "images/s", rate, note="no DALI to compare with")


def describe(step: Measurement) -> str:
    load = step.load
    text = (
        f"{load}, batch {load.batch} {'on streams' if load.stream else 'unary'}, "
        f"p50 {step.latency.p50:.2f} ms, p99 {step.latency.p99:.1f} ms, "
        f"harness {step.harness_cpu_us:.0f} µs an image"
    )
    failures = f"; failed: {dict(step.errors)}" if step.errors else ""
    return text + failures + (f"; {step.harness_limit}" if step.harness_limit else "")


def best_throughput(
    harness: Harness, photos: Sequence[Path], seconds: float
) -> tuple[Measurement, list[Measurement]]:
    """The full-length run of the best load that meets the bound, and the brief sweep before it."""
    harness.run(streamed(photos, max(_CONCURRENCIES), seconds / 8))  # the processes' heaps grow
    sweep = [measure(harness, streamed(photos, each, seconds / 4)) for each in _CONCURRENCIES]
    for candidate in _best_first(sweep):
        step = measure(harness, replace(candidate.load, seconds=seconds))
        if step.meets(MAX_P99_MS):
            return step, sweep
    raise SetupError(f"no load keeps p99 under {MAX_P99_MS} ms")


def _best_first(steps: Sequence[Measurement]) -> list[Measurement]:
    passing = [step for step in steps if step.meets(MAX_P99_MS)]
    return sorted(passing, key=lambda step: step.images_per_second, reverse=True)
