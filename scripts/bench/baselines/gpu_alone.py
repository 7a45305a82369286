"""The GPU's stages with no front end: whole batches, ready in pinned memory, two in flight."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.gpu.device import acquire
from ssdserve.limits import MIB, Limits
from ssdserve.models.bundle.store import load_bundle
from ssdserve.options import Options
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.server.detector import NETWORK_RUNS
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.ipc.shared_memory import Mapping, map_shared, nameless_file
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import NullRecorder
from ssdserve.server.warm_up import batch_of, job_of, warm_backend
from ssdserve.server.worker.backend import Backend, PendingBatch
from ssdserve.server.worker.batcher import Batch

_BATCHES, _ROOM = 3, 128 * MIB


def gpu_alone(model: Path, photos: Sequence[Path], seconds: float) -> float:
    """Images a second, in the better of a server's batches and a `Detector`'s."""
    settings, bundles = PipelineSettings(network_runs=NETWORK_RUNS), [load_bundle(model)]
    backend = warm_backend(acquire("yes"), bundles, settings, NullRecorder())
    planner = Planner(served_models(bundles, backend.engines)[0], Limits())
    backend.attach(arena := map_shared(nameless_file(_BATCHES * _ROOM)))
    files, rates = itertools.cycle(photos), []
    for size in (settings.max_batch, backend.capacity.batch_views):
        batches = [
            _batch([next(files) for _ in range(size)], planner, arena, at)
            for at in range(0, _BATCHES * _ROOM, _ROOM)
        ]
        rates.append(size * _batches_a_second(backend, batches, seconds / 2))
    backend.detach(arena)
    return max(rates)


def _batch(photos: list[Path], planner: Planner, arena: Mapping, at: int) -> Batch:
    files, plan = [photo.read_bytes() for photo in photos], planner.plan(Options(**OPTIONS))
    if (job := job_of(files, planner, plan, Intake(PipelineSettings()))).size > _ROOM:
        raise SetupError("the photos are too large for a whole batch")
    return batch_of(job, Mapping(arena.memory[at : at + _ROOM], arena.address + at))


def _batches_a_second(backend: Backend, batches: list[Batch], seconds: float) -> float:
    pending: deque[PendingBatch] = deque()
    count, started = 0, time.monotonic()
    while time.monotonic() - started < seconds:
        pending.append(backend.launch(batches[count % len(batches)]))
        count += 1
        if len(pending) == 2:
            pending.popleft().finish()
    pending.popleft().finish()
    return count / (time.monotonic() - started)
