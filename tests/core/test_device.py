"""`--use-gpu` against a scripted CUDA runtime, and `wait` against a real card."""

import subprocess
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from ssdserve import SetupError
from ssdserve.gpu import device
from ssdserve.gpu.device import GIB, Device, acquire, gpu_count


@dataclass
class Card:
    free: float
    total: float = 16
    capability: tuple = (9, 0)
    refusals: int = 0  # of a context, as in compute-exclusive mode while another process has it
    integrated: bool = False


class ScriptedCuda:
    """Stands for `cupy.cuda`, and for its `runtime`, `driver` and `nvrtc`."""

    cudaDevAttrIntegrated = 18

    def __init__(self, cards, version):
        self.runtime = self.driver = self.nvrtc = self
        self.cards, self.version = cards, version
        self.contexts, self.current, self.last_error = [], None, 0

    def driverGetVersion(self):
        return self.version

    def getVersion(self):
        return 13, 0

    def getDeviceCount(self):
        if not self.cards:
            raise RuntimeError("cudaErrorNoDevice")
        return len(self.cards)

    def getDeviceProperties(self, index):
        major, minor = self.cards[index].capability
        return {"name": f"Card {index}".encode(), "major": major, "minor": minor}

    def ctxCreate(self, index):
        if self.cards[index].refusals:
            self.cards[index].refusals -= 1
            self.last_error = 46
            raise RuntimeError("cudaErrorDevicesUnavailable")
        self.contexts.append(index)
        self.current = index
        return index

    setDevice = ctxCreate

    def ctxDestroy(self, context):
        self.contexts.remove(context)
        self.current = None

    def memGetInfo(self):
        return self.cards[self.current].free * GIB, self.cards[self.current].total * GIB

    def deviceGetAttribute(self, attribute, index):
        return {18: self.cards[index].integrated}[attribute]

    def check_status(self, status):
        self.last_error = 0
        raise RuntimeError(status)


@pytest.fixture
def machine(monkeypatch):
    def install(*cards, version=13000, meanwhile=lambda: None):
        cuda = ScriptedCuda(cards, version)
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
        clock = SimpleNamespace(sleep=lambda _: meanwhile(), monotonic=time.monotonic)
        monkeypatch.setattr(device, "time", clock)
        return cuda

    return install


def test_no_never_touches_cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace())
    assert acquire("no").kind == "cpu"


@pytest.mark.parametrize("mode", ["yes", "optional", "wait"])
def test_the_largest_free_share_wins_and_alone_keeps_a_context(machine, mode):
    cuda = machine(
        Card(40, 80), Card(12), Card(2, 2), Card(16, capability=(7, 0)), Card(16, 16, refusals=9)
    )
    assert acquire(mode) == Device("cuda", "Card 1", 1)
    assert (cuda.contexts, cuda.current) == ([1], 1)


def test_an_index_is_honoured(machine):
    machine(Card(16), Card(4), Card(1))
    assert (acquire("yes", 1).index, gpu_count()) == (1, 3)
    with pytest.raises(SetupError, match=r"GPU 2 .* 1\.0 of 16\.0 GiB"):
        acquire("yes", 2)
    with pytest.raises(SetupError, match="no GPU 3"):
        acquire("wait", 3)


@pytest.mark.parametrize(
    ("cards", "version", "reason"),
    [
        ([], 0, "no NVIDIA driver"),
        ([Card(16)], 12040, "CUDA 12.4"),
        ([], 13000, "no card"),
        ([Card(16, capability=(6, 1))], 13000, "compute capability"),
    ],
)
def test_where_waiting_cannot_help(machine, caplog, cards, version, reason):
    machine(*cards, version=version, meanwhile=pytest.fail)
    for mode in ("yes", "wait"):
        with pytest.raises(SetupError, match=reason):
            acquire(mode)
    assert acquire("optional").kind == "cpu"
    assert [reason in r.message for r in caplog.records if r.levelname == "WARNING"] == [True]


def test_missing_libraries_are_a_reason_too(machine, monkeypatch):
    def unloadable():
        raise RuntimeError("libnvrtc.so.13")

    machine(Card(16)).getVersion = unloadable
    with pytest.raises(SetupError, match="`cuda` extra"):
        acquire("yes")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert (acquire("optional").kind, gpu_count()) == ("cpu", 0)


def test_optional_leaves_a_full_card_alone(machine, caplog):
    cuda = machine(Card(1))
    assert (acquire("optional").kind, cuda.contexts) == ("cpu", [])
    assert "1.0 of 16.0 GiB are free" in caplog.text


def test_the_page_cache_is_free_only_for_a_card_that_shares_it(machine, monkeypatch, tmp_path):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text("MemFree:         1048576 kB\nMemAvailable:   12582912 kB\n")
    monkeypatch.setattr(device, "_MEMINFO", meminfo)
    machine(Card(1), Card(1, integrated=True))
    assert acquire("yes").index == 1
    assert device.memory(1) == (12 * GIB, 16 * GIB)


def test_wait_outlasts_busy_cards_and_clears_the_stale_error(machine):
    held = []
    cuda = machine(Card(1), Card(16, refusals=50), meanwhile=lambda: held.append(cuda.contexts[:]))
    assert acquire("wait").index == 1
    assert (held, cuda.contexts, cuda.last_error) == ([[]] * 50, [1], 0)


HOLD = """
import sys, cupy
cupy.cuda.runtime.malloc(cupy.cuda.runtime.memGetInfo()[0] - (int(sys.argv[1]) << 20))
print("holding", flush=True)
sys.stdin.read()
"""
WAIT = """
import logging, sys, cupy
from ssdserve.gpu.device import acquire
logging.basicConfig(stream=sys.stdout)
print(acquire("wait", 0).kind, cupy.sort(cupy.array([3, 1, 2])).get())
"""


@pytest.mark.gpu
@pytest.mark.whole_card
@pytest.mark.parametrize("mib_left", [2048, 64])  # the second leaves no room even for a context
def test_wait_on_a_real_card(mib_left):
    def python(code):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen([sys.executable, "-uc", code, str(mib_left)], text=True, **pipes)

    with python(HOLD) as holder:
        assert holder.stdout.readline() == "holding\n"
        with python(WAIT) as waiter:
            try:
                assert "waiting for a GPU" in waiter.stdout.readline()
                holder.stdin.close()
                # The sort is Thrust's, which fails on an error left in the last-error slot.
                assert waiter.communicate(timeout=60)[0].endswith("cuda [1 2 3]\n")
            finally:
                waiter.kill()
