"""Turns CUDA source into a cubin in the kernel cache.

NVRTC runs in a process for each source. In threads, as CuPy would run it, they hold each other up.
"""

import hashlib
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.gpu import nvrtc
from ssdserve.system.whole_file import staged

_OPTIONS = ("--std=c++17", "-ftz=true", "--device-as-default-execution-space", "--no-cache")


def cubin_path(source: str, capability: str) -> str:
    """For a card of compute `capability`, such as "90"."""
    library, options = toolkit()[0], options_for(source, capability)
    key = hashlib.sha256(f"{Path(library).stat().st_size}{options}{source}".encode()).hexdigest()
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or Path.home() / ".cupy" / "kernel_cache")
    path = folder / f"ssdserve-{key}.cubin"
    if not os.access(path, os.R_OK):
        command = [sys.executable, "-I", "-S", nvrtc.__file__, library, *options]
        done = subprocess.run(command, input=source.encode(), capture_output=True)
        if done.returncode:
            log = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
            raise SetupError(f"a kernel does not compile for sm_{capability}: {log}")
        _save(done.stdout, path)
    return str(path)


def options_for(source: str, capability: str | int) -> list[str]:
    specific = "a" * ("wgmma.mma_async" in source)  # to this one architecture
    return [*_OPTIONS, f"-arch=sm_{capability}{specific}", f"-I{toolkit()[1]}"]


@cache
def toolkit() -> tuple[str, str]:
    """NVRTC's library, and the folder of CUDA's headers."""
    from cuda import pathfinder

    try:
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except RuntimeError:
        library = None
    headers = pathfinder.find_nvidia_header_directory("cudart")
    if library is None or headers is None:
        raise SetupError("NVRTC or CUDA's headers are missing; install ssdserve's `cuda` extra")
    return library, headers


def _save(cubin: bytes, path: Path) -> None:
    """Whole or not at all, since other processes share the cache and it outlives a power cut."""
    try:
        with staged(path) as written:
            written.write_bytes(cubin)
    except (OSError, SetupError) as error:
        raise SetupError(
            f"cannot keep kernels in {path.parent} ({error}). "
            "Set CUPY_CACHE_DIR to a folder that can be written."
        ) from error
