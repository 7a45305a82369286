"""`ssdserve doctor`."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import pytest

from ssdserve.scripts.commands import doctor
from tests.core.test_device import Card, ScriptedCuda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU needs Linux")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Scripts CUDA. What only a real card can do is left out."""
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def install(*cards, version=13000, lacks=()):
        def load(name):
            if name in lacks:
                raise pathfinder.DynamicLibNotFoundError(name)

        cupy = ModuleType("cupy")
        cupy.cuda, cupy.__version__ = ScriptedCuda(cards, version), "14"
        cupy.__path__ = [str(tmp_path / "cupy")]
        monkeypatch.setitem(sys.modules, "cupy", cupy)
        monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
        monkeypatch.setattr(doctor.device, "RETRY_SECONDS", 0)
        checks = [replace(c, run=str) if "card" in c.needs else c for c in doctor.CHECKS]
        monkeypatch.setattr(doctor, "CHECKS", checks)

    return install


def test_a_sound_machine(run, machine):
    machine(Card(4), Card(12))
    said = run("doctor").stdout
    assert "ok       card: GPU 1 of 2, Card 1, 12.0/16.0 GiB free" in said
    assert "PROBLEM" not in said


@pytest.mark.parametrize(
    ("cards", "settings", "problem", "mend"),
    [
        ([], {"version": 0}, "driver: no NVIDIA driver", "580"),
        ([Card(16)], {"version": 12040}, "driver: the NVIDIA driver supports CUDA 12.4", "580"),
        ([Card(16)], {"lacks": ["cudnn"]}, "CUDA libraries: cannot load cudnn", "[cuda]"),
        ([], {}, "card: CUDA finds no card", "CUDA_VISIBLE_DEVICES"),
        ([Card(1)], {}, "card: GPU 0 (Card 0) is busy", "--use-gpu wait"),
    ],
)
def test_each_fault_is_named_once_with_its_mend(run, machine, cards, settings, problem, mend):
    machine(*cards, **settings)
    _, after = run("doctor", status=1).stdout.split("PROBLEM  ")
    assert after.startswith(problem)
    assert mend in after.splitlines()[1]
    assert "The CPU works" in after


@pytest.mark.parametrize(
    "names", [("onnxruntime", "onnxruntime-gpu"), ("cupy-cuda12x", "cupy-cuda13x")]
)
def test_two_packages_of_one_module_clash_only_in_one_folder(
    run, machine, monkeypatch, tmp_path, names
):
    def install(name, folder):
        record = folder / f"{name.replace('-', '_')}-1.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        monkeypatch.syspath_prepend(folder)

    machine(Card(16))
    install(names[0], tmp_path / "shadowed")
    install(names[1], tmp_path)
    run("doctor")
    install(names[0], tmp_path)
    monkeypatch.setattr("onnxruntime.__path__", [str(tmp_path / "onnxruntime")])
    assert f"{names[0]} and {names[1]} overwrite each other" in run("doctor", status=1).stdout


@pytest.mark.gpu
def test_a_real_card(run):
    assert "Ready to serve on the GPU" in run("doctor").stdout


@pytest.mark.parametrize(("capability", "status"), [("100", 0), ("103", 0), ("90", 1)])
def test_a_card_that_onnx_runtime_has_no_code_for_is_named(run, monkeypatch, capability, status):
    def fail(provider):
        raise RuntimeError("no kernel image is available for execution on the device")

    cuda = SimpleNamespace(Device=lambda: SimpleNamespace(compute_capability=capability))
    monkeypatch.setattr(doctor.device, "_cuda", lambda: cuda)
    monkeypatch.setattr(doctor, "_run_convolution", fail)
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: None, raising=False)
    monkeypatch.setattr(doctor, "CHECKS", [replace(doctor.CHECKS[-1], needs=())])
    said = run("doctor", status=status).stdout
    assert (f"has no code for this card (sm_{capability})" in said) == (status == 0)
