"""A stand-in for CuPy that runs our unchanged `.cu` files and launchers on the CPU.

Where there is no GPU, `conftest.py` calls `install()`, so `import cupy` in the pytest process gives
`cupy/` in this folder, and code there that asks CuPy for a GPU finds the emulated one. Child
processes see no GPU unless they get `environment()` (the `kernel_environment` fixture). For a
script, put this folder on PYTHONPATH.

Kernels are compiled by g++ against `include/`. Blocks run one after another and threads are fibers
that switch only at barriers and warp intrinsics. Work is done as it is enqueued, so a missing wait
between streams goes unnoticed, and nothing is learnt about speed. These raise an exception:

- arguments that differ from the parameters in number or size;
- a grid, block or dynamic shared memory beyond CUDA's limits or the kernel's `__launch_bounds__`;
- a deadlock, a misaligned access, a shift by the type's width or more, an index beyond a C array;
- a write past dynamic shared memory, or any access past an allocation (rounded up to 256 bytes).

Fresh device and shared memory hold bytes of 0x7F. SSDSERVE_EMULATOR_REVERSE=1 runs threads last to
first, which exposes most missing barriers. Subnormal floats count as zero, as they do under CuPy,
but a multiply and an add are never fused unless the source says so.

`__CUDA_ARCH__` is not defined. Put a function with inline PTX under `#ifdef __CUDA_ARCH__` and a
C++ twin of it in `twins/WORD.h`, which is included ahead of any source that contains WORD. Twins of
warp-wide instructions use `auto lanes = emulator::gather(mask, value)` and read `lanes[i]`.
"""

import importlib.util
import os
import platform
import shutil
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def obstacle():
    """Why kernels cannot be emulated on this machine, or None."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the CUDA emulator needs x86-64 Linux"
    if not shutil.which("g++"):
        return "the CUDA emulator needs g++ 12 or later"
    return None


def install():
    """Leaves `sys.path` alone, because `multiprocessing` hands that on to children."""
    spec = importlib.util.spec_from_file_location("cupy", FOLDER / "cupy" / "__init__.py")
    sys.modules["cupy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["cupy"])


def environment():
    """The environment for a child process in which `cupy` is the stand-in."""
    paths = filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
