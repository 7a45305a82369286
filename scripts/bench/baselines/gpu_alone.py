"""The GPU's stages with no front end: whole batches, ready in pinned memory, two in flight."""

import itertools
import math
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.gpu.device import acquire
from ssdserve.limits import MIB, Limits
from ssdserve.models.bundle_store import load_bundle
from ssdserve.options import Options
from ssdserve.scripts.bench.workloads import OPTIONS
from ssdserve.server.frontend.call import Images
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.job import Item, Job, JobWriter
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.ipc.shared_memory import map_shared, nameless_file
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import NullRecorder
from ssdserve.server.warm_up import warm_backend
from ssdserve.server.worker.backend import PendingBatch
from ssdserve.server.worker.batcher import Batch

_BATCHES, _ROOM = 3, 64 * MIB


def gpu_alone(model: Path, photos: Sequence[Path], seconds: float) -> float:
    """Images a second."""
    settings, bundles = PipelineSettings(), [load_bundle(model)]
    backend = warm_backend(acquire("yes"), bundles, settings, NullRecorder())
    planner = Planner(served_models(bundles, backend.engines)[0], Limits())
    plans, files = [planner.plan(Options(**OPTIONS))] * settings.max_batch, itertools.cycle(photos)
    backend.attach(arena := map_shared(nameless_file(_BATCHES * _ROOM)))
    batches = []
    for at in range(0, _BATCHES * _ROOM, _ROOM):
        images = Images([next(files).read_bytes() for _ in plans], [], {}, True)
        items = [i for i in Intake(settings).items(images, planner, plans) if isinstance(i, Item)]
        if len(items) < len(plans) or len({item.work_class for item in items}) > 1:
            raise SetupError("the photos are not all JPEGs of one kind that the kernels take")
        place = arena.memory[at : at + _ROOM], arena.address + at
        if (writer := JobWriter(items, 0, math.inf, solo=False)).size > _ROOM:
            raise SetupError("the photos are too large for a whole batch")
        writer.write(*place, generation=0, now=0)
        batches.append(Batch([Job(*place, sender=None)], alone=False))
    pending: deque[PendingBatch] = deque()
    count, started = 0, time.monotonic()
    while time.monotonic() - started < seconds:
        pending.append(backend.launch(batches[count % _BATCHES]))
        count += 1
        if len(pending) == 2:
            pending.popleft().finish()
    pending.popleft().finish()
    rate = count * len(plans) / (time.monotonic() - started)
    backend.detach(arena)
    return rate
