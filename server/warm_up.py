"""Opens a back end and sends a sample through it, so that no caller waits for a kernel to load."""

import io
import math
import sys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ssdserve.errors import SetupError
from ssdserve.gpu.device import Device
from ssdserve.limits import Limits
from ssdserve.models.bundle import Bundle
from ssdserve.options import Options, Tiles
from ssdserve.server.frontend.intake import Intake
from ssdserve.server.frontend.planner import ImagePlan, Planner
from ssdserve.server.ipc.items import Item
from ssdserve.server.ipc.job import Job, JobTerms, JobWriter
from ssdserve.server.ipc.pool_state import served_models
from ssdserve.server.ipc.shared_memory import Mapping
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Backend, loading
from ssdserve.server.worker.batcher import Batch
from ssdserve.server.worker.open import open_backend


def warm_backend(
    device: Device, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
) -> Backend:
    """Call it on the thread that will launch, which has the card as its current device."""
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
            with loading(bundle):
                job = job_of([sample.getvalue()], planner, plan, Intake(PipelineSettings()))
                backend.launch(batch_of(job)).finish()


def job_of(files: list[bytes], planner: Planner, plan: ImagePlan, intake: Intake) -> JobWriter:
    """With no front end, and however large."""
    items = [item for item in intake.items(files, [plan] * len(files)) if isinstance(item, Item)]
    terms = JobTerms(planner.model.index, planner.row_dtype.itemsize, *[sys.maxsize] * 3)
    if items and len((job := JobWriter(items, terms, math.inf)).items) == len(files):
        return job
    raise SetupError("the files are not all JPEGs of one kind that the kernels take")


def batch_of(job: JobWriter, slot: Mapping | None = None) -> Batch:
    if slot is None:
        memory = np.zeros(job.size, np.uint8)
        slot = Mapping(memory.data, memory.ctypes.data)
    job.write(*slot, generation=0, now=0)
    return Batch([Job(*slot, sender=None)], alone=False)
