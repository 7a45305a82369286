"""`ssdserve doctor`"""

import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from types import ModuleType

import click

from ssdserve import __version__
from ssdserve.errors import SetupError
from ssdserve.gpu import device

_ADD_EXTRA = "In ssdserve's checkout, run: pip install '.[cuda]'"
_LIBRARIES = ("cudart", "nvrtc", "cublasLt", "cublas", "curand", "cufft", "cudnn")


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]  # says what it found, or raises
    mend: str
    needs: tuple[str, ...] = ()


class _Limited(Exception):
    """The GPU back end runs, but not every model."""


@click.command()
def command() -> None:
    """Check the driver, the card, the CUDA libraries and ONNX Runtime.

    The exit status is 0 only if the GPU back end can run.
    """
    click.echo(f"ssdserve {__version__}, Python {platform.python_version()}, {sys.executable}\n")
    passed: set[str] = set()
    for check in CHECKS:
        if lacking := [name for name in check.needs if name not in passed]:
            click.echo(f"skipped  {check.name}: needs {' and '.join(lacking)}")
            continue
        try:
            click.echo(f"ok       {check.name}: {check.run()}")
            passed.add(check.name)
        except _Limited as limit:
            click.echo(f"limited  {check.name}: {limit}")
            passed.add(check.name)
        except Exception as error:  # a broken installation raises anything at all
            cause = " ".join(str(error).split())[:400]
            click.echo(f"PROBLEM  {check.name}: {cause}\n         {check.mend}")
    if len(passed) == len(CHECKS):
        click.echo("\nReady to serve on the GPU.")
        return
    cpu = " The CPU works: --use-gpu no." if "ONNX Runtime" in passed else ""
    click.echo(f"\nMend the above to serve on the GPU.{cpu}")
    sys.exit(1)


def _sole_package(module: ModuleType, pattern: str) -> str:
    """Packages that provide one module clash only if they are installed in the same folder."""
    folder = str(Path(module.__path__[0]).parent)
    names = {d.name for d in metadata.distributions(path=[folder]) if re.fullmatch(pattern, d.name)}
    if len(names) > 1:
        raise SetupError(f"{' and '.join(sorted(names))} overwrite each other in {folder}")
    return f"{min(names, default=module.__name__)} {module.__version__}"


def _onnxruntime() -> str:
    import onnxruntime

    found = _sole_package(onnxruntime, r"onnxruntime([-_]gpu)?")
    _run_convolution("CPUExecutionProvider")
    return found


def _cupy() -> str:
    if sys.platform != "linux":
        raise SetupError(f"this machine runs {platform.system()}")
    import cupy

    return _sole_package(cupy, r"cupy([-_](cuda|rocm).*)?")


def _driver() -> str:
    return f"supports CUDA {device.driver_cuda_version()}"


def _libraries() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    missing = []
    for name in _LIBRARIES:
        try:
            load_nvidia_dynamic_lib(name)
        except RuntimeError:
            missing.append(name)
    if missing:
        raise SetupError(f"cannot load {', '.join(missing)}")
    return ", ".join(_LIBRARIES)


def _card() -> str:
    try:
        card = device.acquire("yes")
    except SetupError as error:
        raise SetupError(str(error.__cause__)) from error
    free, total = (size / device.GIB for size in device.memory(card.index))
    return f"GPU {card.index} of {device.gpu_count()}, {card.name}, {free:.1f}/{total:.1f} GiB free"


def _kernel() -> str:
    import cupy

    if (total := int((cupy.arange(100, dtype="float16") * 2).sum(dtype="float32"))) != 9900:
        raise SetupError(f"a kernel gave {total} for 9900")
    return "compiled and ran one"


def _network_on_gpu() -> str:
    import onnxruntime

    onnxruntime.preload_dlls()
    try:
        _run_convolution("CUDAExecutionProvider")
    except Exception as error:  # ONNX Runtime's exceptions share no narrower base
        if reason := device.missing_from_onnxruntime():
            raise _Limited(reason) from error
        raise
    return "ran a convolution"


def _run_convolution(provider: str) -> None:
    import numpy as np
    import onnx.parser
    import onnxruntime

    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "check (float[1, 4, 3, 3] x) => (float[1, 1, 1, 1] y) "
        "{ sum = Conv(x, x) y = Abs(sum) }"  # cuDNN's code, and then ONNX Runtime's own
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=[provider], enable_fallback=False
    )
    if session.get_providers()[0] != provider:  # a provider that does not load is only logged
        raise SetupError(f"{provider} does not load")
    if (total := session.run(None, {"x": np.ones((1, 4, 3, 3), np.float32)})[0].item()) != 36:
        raise SetupError(f"a convolution gave {total} for 36")


_REINSTALL = "Run `pip uninstall onnxruntime onnxruntime-gpu`, then install ssdserve again."
CHECKS = (
    Check("ONNX Runtime", _onnxruntime, _REINSTALL),
    Check(
        "CuPy",
        _cupy,
        "The GPU needs Linux. There, uninstall every cupy package and install cupy-cuda13x.",
    ),
    Check(
        "driver",
        _driver,
        "Install NVIDIA's driver 580 or later, until nvidia-smi works. Give Docker `--gpus all`.",
        ("CuPy",),
    ),
    Check("CUDA libraries", _libraries, _ADD_EXTRA, ("CuPy",)),
    Check(
        "card",
        _card,
        "See nvidia-smi and CUDA_VISIBLE_DEVICES. `--use-gpu wait` waits for a busy card.",
        ("driver",),
    ),
    Check("kernels", _kernel, _ADD_EXTRA, ("card",)),
    Check("ONNX Runtime on the GPU", _network_on_gpu, f"{_REINSTALL} {_ADD_EXTRA}", ("card",)),
)
