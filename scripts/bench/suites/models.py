"""Each model through `Detector`: its first start, its rate and one image a call."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ssdserve.errors import SetupError
from ssdserve.schema.model_spec import Engine
from ssdserve.scripts.bench.one_caller import Calls, files_of, large_call
from ssdserve.scripts.bench.rows import Row, Setup
from ssdserve.server.detector import Detector

_FIRST_START = """
import sys, time
started = time.monotonic()
from ssdserve import Detector
with Detector(sys.argv[1], use_gpu=sys.argv[2]) as detector:
    detector.detect([sys.argv[3]])
    print(time.monotonic() - started)
"""


def run(setup: Setup) -> Iterator[Row]:
    """One image a call stands beside the first model's time, and the rate beside the model's own
    in ONNX Runtime."""
    first: tuple[str, float] | tuple[()] = ()
    # The suite has a process of its own, which may load a kernel from any earlier model's cache.
    with TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for number, path in enumerate(setup.networks or (setup.model,)):
            os.environ["CUPY_CACHE_DIR"] = str(Path(caches) / str(number))
            start = _first_start(setup, path)
            yield Row(f"{path.name}, first start", "s", start, note="with an empty kernel cache")
            rate, milliseconds = _through_detector(setup, path, "auto")
            yield Row(f"{path.name}, one a call", "ms", milliseconds, *first)
            first = first or (path.name, milliseconds)
            peer = _through_detector(setup, path, "onnxruntime")[0]
            yield Row(f"{path.name}, Detector", "images/s", rate, "--engine onnxruntime", peer)


def _first_start(setup: Setup, path: Path) -> float:
    """Seconds from the first import to the first boxes."""
    arguments = map(str, (path, setup.use_gpu, setup.standard[0]))
    done = subprocess.run([sys.executable, "-c", _FIRST_START, *arguments], stdout=subprocess.PIPE)
    if done.returncode:
        raise SetupError(f"{path.name} does not start; its error is above")
    return float(done.stdout)


def _through_detector(setup: Setup, path: Path, engine: Engine) -> tuple[float, float]:
    files, seconds = files_of(setup.standard), setup.seconds / 4
    with Detector(path, use_gpu=setup.use_gpu, engine=engine) as detector:
        exact = not setup.on_gpu or detector.list_models().model().engine == "fused"
        calls = partial(Calls, detector.detect, files, exact=exact)
        rate = calls(large_call(setup) // 2).rate(seconds)
        return rate, 1e3 * calls(1).median_seconds(seconds / 2)
