"""What can be shown of Arm hosts without one: the C and the convolutions compile for them."""

import shutil

import pytest

from ssdserve.models.engines.fused.kernel.launcher import Card
from ssdserve.models.engines.fused.launchers import make_launcher
from ssdserve.models.engines.fused.plan import make_plan
from ssdserve.native.compiler import compile_source, generated_header, whole_source
from tests.models.fused.checks import in_int8
from tests.models.fused.test_int8 import mixed
from tests.support.launch_check import usage
from tests.support.material import ROOT

CROSS_COMPILER = "aarch64-linux-gnu-gcc"
AARCH64 = 183  # in an ELF header
FILES = sorted(
    path
    for folder in ("core", "preprocess", "scripts", "server")
    for path in (ROOT / folder).rglob("*.c")
)


@pytest.mark.skipif(not shutil.which(CROSS_COMPILER), reason=f"needs {CROSS_COMPILER}")
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_c_compiles(path, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"{CROSS_COMPILER} -Werror")
    source = whole_source(path, generated_header(path).read_text(encoding="utf-8"))
    compile_source(source, tmp_path / "library.so")
    assert (tmp_path / "library.so").read_bytes()[18] == AARCH64


@pytest.mark.long
@pytest.mark.parametrize(
    ("capability", "kib"), [(87, 163), (110, 227), (121, 99)], ids=["Orin", "Thor", "Spark"]
)
def test_convolutions_compile_in_both_precisions(capability, kib):
    card = Card(20, 1024 * kib, capability)
    for step in make_plan(in_int8(mixed())[0]).steps[:2]:
        (kernel,) = make_launcher(step).kernels(12, card)
        (found,) = usage(kernel.program.source, capability)
        assert found.threads == kernel.threads
        assert kernel.shared_bytes + found.shared_bytes <= card.shared_bytes
