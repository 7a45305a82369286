"""Measures a server with the load harness."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.scripts.loadtest.harness import CONNECTIONS, Harness, default_processes
from ssdserve.scripts.loadtest.measurement import STAGES, Measurement, Progress
from ssdserve.scripts.loadtest.plan import Load, Target
from ssdserve.scripts.loadtest.reference import take_reference
from ssdserve.scripts.output.terminal import note

MAX_P99_MS = 50
_REQUEST_BYTES = 2_000_000  # smaller requests cost more an image, and larger ones lengthen the tail
_CONCURRENCIES = (1, 10, 30, 45, 60, 80)
_WARMUP = 0.2


def harness_for(address: str, photos: Sequence[Path]) -> Harness:
    target = Target(address, options=OPTIONS)
    return Harness(target, take_reference(target, photos, note), default_processes(), CONNECTIONS)


def streamed(photos: Sequence[Path], concurrency: int, seconds: float) -> Load:
    batch = _REQUEST_BYTES * len(photos) // sum(path.stat().st_size for path in photos)
    return Load(concurrency, None, min(max(batch, 1), 32), True, seconds, _WARMUP)


def measure(
    harness: Harness, load: Load, watch: Callable[[Progress], None] = lambda _: None
) -> Measurement:
    step = harness.run(load, watch)
    stages = ", ".join(f"{name} {ms:.2f}" for name, ms in zip(STAGES, step.stages, strict=True))
    note(f"{step.images_per_second:,.0f} images/s: {describe(step)}; server ms: {stages}")
    if step.wrong_images:
        raise SetupError(f"the server gave wrong answers: {dict(step.errors)}")
    return step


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
