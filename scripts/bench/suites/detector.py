"""`Detector` from one thread, beside the GPU alone and DALI."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.scripts.bench.baselines.gpu_alone import gpu_alone
from ssdserve.scripts.bench.one_caller import rate_of
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.scripts.bench.through_grpc import beside_dali
from ssdserve.scripts.bench.workloads import as_progressive
from ssdserve.server.detector import Detector


def run(setup: Setup) -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        progressive = as_progressive(setup.standard, Path(folder))
        workloads = {"standard": setup.standard, "camera": setup.camera, "progressive": progressive}
        ceiling = gpu_alone(setup.model, setup.standard, setup.seconds / 4)
        with Detector(setup.model, use_gpu="yes") as detector:
            rates = {
                name: rate_of(detector.detect, photos, setup.seconds / 2)
                for name, photos in workloads.items()
            }
        yield Row("Detector, standard", "images/s", rates["standard"], "the GPU alone", ceiling)
        cases = {f"Detector, {name}": (rates[name], photos) for name, photos in workloads.items()}
        yield from beside_dali(cases, setup.seconds)
