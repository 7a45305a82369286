"""Every kernel compiles for, and fits, every supported architecture. No GPU is needed."""

import importlib

import pytest

from ssdserve.gpu.kernels import Program
from ssdserve.gpu.nvrtc import CompileError
from tests.support.launch_check import Usage, check_launchable, usage
from tests.support.material import ROOT

FOLDERS = ("core", "preprocess", "models", "server", "client", "video", "scripts")
# Compiled once for each layer's shape; the fused engine's tests check those variants.
GENERATED = ROOT / "models" / "engines" / "fused"


def files(pattern):
    return sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob(pattern))


def programs_in(value):
    if isinstance(value, Program):
        yield value
    elif isinstance(value, dict | list | tuple):
        for member in value.values() if isinstance(value, dict) else value:
            yield from programs_in(member)


@pytest.fixture(scope="module")
def programs():
    found = set()
    for path in files("*.py"):
        if "Program" in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("core.")
            names = vars(importlib.import_module(f"ssdserve.{name}"))
            found.update(programs_in([names[key] for key in names if not key.startswith("__")]))
    return found


@pytest.mark.parametrize(
    "path",
    [path for path in files("*.cu") if GENERATED not in path.parents],
    ids=lambda path: str(path.relative_to(ROOT)),
)
def test_kernels_launch_on_every_architecture(path, programs):
    sources = {program.source for program in programs if program.path.resolve() == path}
    assert sources, "no module-level Program loads this file"
    for source in sources:
        check_launchable(source)


def kernel(bounds="__launch_bounds__(256)", floats=100):
    return f"""extern "C" __global__ void {bounds} rotate(float* values) {{
      __shared__ float staged[{floats}];
      staged[threadIdx.x] = values[threadIdx.x];
      __syncthreads();
      values[threadIdx.x] = staged[threadIdx.x + 1];
    }}"""


def test_usage_is_read_from_the_compiler():
    (found,) = usage(kernel(), 86)
    assert (found.kernel, found.threads, found.shared_bytes) == ("rotate", 256, 400)
    assert 4 <= found.registers <= 32


def test_a_kernel_without_launch_bounds_fails():
    with pytest.raises(AssertionError, match="sm_90: rotate has no __launch_bounds__"):
        check_launchable(kernel(bounds=""), [90])


def test_shared_memory_fails_only_where_it_does_not_fit():
    check_launchable(kernel(), [80, 90], dynamic_shared_bytes=99 * 1024)
    with pytest.raises(AssertionError, match="sm_86: rotate needs 101776 bytes"):
        check_launchable(kernel(), [80, 86], dynamic_shared_bytes=99 * 1024)


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_static_shared_memory_stops_at_48_kib(architecture):
    with pytest.raises((CompileError, AssertionError), match=r"5\d{4} bytes|too much shared"):
        check_launchable(kernel(floats=13000), [architecture])


@pytest.mark.parametrize(
    ("threads", "registers", "fits"),
    [(1024, 64, True), (1024, 65, False), (256, 255, True), (288, 200, False), (2048, 16, False)],
)
def test_registers_must_fit_a_block(threads, registers, fits):
    assert fits == (not list(Usage("kernel", threads, registers, 0).problems(90)))
