"""Opens a back end and sends a sample through it, so that no caller waits for a kernel to load."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ssdserve.gpu.device import Device
from ssdserve.limits import Limits
from ssdserve.models.bundle import Bundle
from ssdserve.options import Options, Tiles
from ssdserve.server.frontend.call import Images
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.planner import Planner
from ssdserve.server.ipc.job import Item, Job, JobWriter
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Backend, loading
from ssdserve.server.worker.batcher import Batch
from ssdserve.server.worker.open import open_backend


def warm_backend(
    device: Device, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
) -> Backend:
    """Call it on the thread that will launch: CUDA graphs belong to a thread."""
    backend = open_backend(device, bundles, settings, recorder)
    _send_samples(backend, bundles)
    recorder.drain()
    return backend


def _send_samples(backend: Backend, bundles: Sequence[Bundle]) -> None:
    picture = Image.linear_gradient("L").resize((48, 32)).convert("RGB")
    for bundle, model in zip(bundles, served_models(bundles, backend.engines), strict=True):
        planner = Planner(model, Limits())
        plan = planner.plan(Options(tiles=Tiles(1, 2)))  # tiles bring in the merge kernel
        for progressive in (False, True):
            picture.save(sample := io.BytesIO(), "JPEG", progressive=progressive)
            images = Images([sample.getvalue()], [""], {}, all_files=True)
            (item,) = Intake(PipelineSettings()).items(images, planner, [plan])
            if isinstance(item, Item):
                with loading(bundle):
                    backend.launch(batch_of([item], model.index)).finish()


def batch_of(items: list[Item], model: int) -> Batch:
    """With no front end and no shared memory."""
    writer = JobWriter(items, model, math.inf, solo=False)
    memory = np.zeros(writer.size, np.uint8)
    writer.write(memory.data, memory.ctypes.data, generation=0, now=0)
    return Batch([Job(memory.data, memory.ctypes.data, sender=None)], alone=False)
