"""`ssdserve doctor`."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ssdserve.scripts import doctor
from tests.client.test_device import Card, ScriptedCuda

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the GPU needs Linux")


@pytest.fixture
def machine(monkeypatch):
    """Scripts CUDA. What only a real card can do is left out."""
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def install(*cards, version=13000, lacks=()):
        def load(name):
            if name in lacks:
                raise pathfinder.DynamicLibNotFoundError(name)

        cupy = SimpleNamespace(cuda=ScriptedCuda(cards, version), __version__="14")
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


def test_two_onnx_runtimes(run, machine, monkeypatch):
    machine(Card(16))
    both = [SimpleNamespace(name=name) for name in ("onnxruntime", "onnxruntime-gpu")]
    monkeypatch.setattr(doctor.metadata, "distributions", lambda: both)
    assert "pip uninstall onnxruntime onnxruntime-gpu" in run("doctor", status=1).stdout


@pytest.mark.gpu
def test_a_real_card(run):
    assert "Ready to serve on the GPU" in run("doctor").stdout
