"""Compiles CUDA source with NVRTC, which needs no GPU, and says what would not launch where."""

import getpass
import hashlib
import math
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from ssdserve.errors import SetupError
from ssdserve.gpu.compiler import options_for, toolkit
from ssdserve.gpu.nvrtc import compile_to

# The most shared memory, static and dynamic together, that a block can opt in to.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
ARCHITECTURES = tuple(SHARED_KIB)
_CACHE = Path(tempfile.gettempdir()) / f"ssdserve-launch-check-{getpass.getuser()}"


@dataclass(frozen=True)
class Usage:
    kernel: str
    threads: int | None  # from __launch_bounds__
    registers: int
    shared_bytes: int

    def problems(self, architecture, dynamic_shared_bytes=0):
        if self.threads is None:
            yield "has no __launch_bounds__"
        elif self.threads > 1024:
            yield f"allows {self.threads} threads a block"
        # Registers go to warps in eights a thread, from four partitions of 16,384 each.
        elif math.ceil(self.threads / 128) * 32 * math.ceil(self.registers / 8) * 8 > 16384:
            yield f"needs {self.registers} registers for each of {self.threads} threads"
        if self.shared_bytes > 48 * 1024:
            yield f"declares {self.shared_bytes} bytes of static shared memory"
        shared_bytes = self.shared_bytes + dynamic_shared_bytes
        if shared_bytes > SHARED_KIB[architecture] * 1024:
            yield f"needs {shared_bytes} bytes of shared memory"


def check_launchable(source, architectures=ARCHITECTURES, dynamic_shared_bytes=0):
    """Fails unless every kernel in `source` (a `Program.source`) launches on each architecture."""
    require_toolkit()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        usages = pool.map(lambda architecture: usage(source, architecture), architectures)
    problems = [
        f"sm_{architecture}: {each.kernel} {problem}"
        for architecture, kernels in zip(architectures, usages, strict=True)
        for each in kernels
        for problem in each.problems(architecture, dynamic_shared_bytes)
    ]
    assert not problems, "\n".join(problems)


def usage(source, architecture):
    """What each kernel in `source` takes."""
    report = _report(source, architecture)
    found = []
    for name, directives in re.findall(r"\.entry (\w+)\([^)]*\)([^{]*)\{", report):
        bounds = re.search(r"\.maxntid ([\d, ]+)", directives)
        used = re.search(rf"entry function '{name}'.*?Used (\d+) registers([^\n]*)", report, re.S)
        shared = re.search(r"(\d+) bytes smem", used[2])
        threads = math.prod(map(int, bounds[1].split(","))) if bounds else None
        found.append(Usage(name, threads, int(used[1]), int(shared[1]) if shared else 0))
    assert found, "the source has no kernel"
    return found


def require_toolkit():
    pytest.importorskip("cuda.pathfinder")
    try:
        return toolkit()
    except SetupError as error:
        pytest.skip(str(error))


def _report(source, architecture):
    """The log of ptxas, then the head of each kernel's PTX."""
    library = require_toolkit()[0]
    options = [*options_for(source, architecture), "--ptxas-options=-v"]
    key = f"{Path(library).stat().st_size}{options}{source}"
    path = _CACHE / hashlib.sha256(key.encode()).hexdigest()
    if not path.exists():
        parts = compile_to(["ProgramLog", "PTX"], library, source.encode(), options)
        log, ptx = map(bytes.decode, parts)
        _CACHE.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=_CACHE, delete=False) as file:
            file.write("\n".join([log, *re.findall(r"\.entry [^{]*\{", ptx)]))
        Path(file.name).replace(path)
    return path.read_text()
