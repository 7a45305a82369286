"""The one place where a back end is chosen."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ssdserve.device import Device
from ssdserve.limits import Limits
from ssdserve.models.bundle import Bundle
from ssdserve.options import Options, Tiles
from ssdserve.server.backend import Backend, loading
from ssdserve.server.batcher import Batch
from ssdserve.server.fleet import served_models
from ssdserve.server.intake import Intake
from ssdserve.server.jobs import Job, JobWriter
from ssdserve.server.planner import Planner
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.tally import Tally


def open_backend(
    device: Device, bundles: Sequence[Bundle], settings: PipelineSettings, tally: Tally
) -> Backend:
    """Load and warm. Call it on the thread that will launch: CUDA graphs belong to a thread."""
    backend: Backend
    if device.kind == "cuda":
        from ssdserve.server.gpu_backend import GpuBackend

        backend = GpuBackend(bundles, settings, tally)
    else:
        from ssdserve.server.cpu_backend import CpuBackend

        backend = CpuBackend(bundles, settings, tally)
    _warm_up(backend, bundles)
    tally.drain()
    return backend


def _warm_up(backend: Backend, bundles: Sequence[Bundle]) -> None:
    """Sends a sample through each model, so that no caller waits for a kernel to load."""
    sample = io.BytesIO()
    Image.linear_gradient("L").resize((48, 32)).convert("RGB").save(sample, "JPEG")
    intake = Intake(PipelineSettings())
    for bundle, model in zip(bundles, served_models(bundles, backend.engines), strict=True):
        planner = Planner(model, Limits())
        plan = planner.plan(Options(tiles=Tiles(1, 2)))  # tiles bring in the merge kernel
        item = intake.direct(0, sample.getvalue(), planner, plan)
        assert item is not None
        writer = JobWriter([item], model.index, math.inf, solo=False)
        memory = np.zeros(writer.size, np.uint8)
        writer.write(memory, generation=0, now=0)
        with loading(bundle):
            backend.launch(Batch([Job(memory, sender=None)], alone=False)).land()
