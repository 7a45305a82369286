"""Forks, threads and exits, each in a program of its own."""

import subprocess
import sys

import pytest

from tests.support import image_files as files

START = """
import itertools, os, signal, sys, threading
from ssdserve import Detector, SetupError

model, use_gpu, *paths = sys.argv[1:]
answered = lambda results: sum(result.error is None for result in results)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except SetupError as error:
            print("fork" in str(error) and "refused", flush=True)
        # CuPy's destructors print errors in a forked child, where multiprocessing runs none.
        (sys.exit if use_gpu == "no" else os._exit)(0)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def run(tiny_model, tmp_path):
    paths = [tmp_path / "a.jpg", tmp_path / "b.png", tmp_path / "c.avif"]
    for path in paths:
        files.picture().save(path)

    def run(program, use_gpu="no"):
        command = [sys.executable, "-Wignore", "-c", START + program, tiny_model, use_gpu, *paths]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@pytest.mark.parametrize("use_gpu", ["no", pytest.param("optional", marks=pytest.mark.gpu)])
def test_a_fork_is_named_and_harms_no_parent(run, use_gpu):
    program = """
detector = Detector(model, use_gpu=use_gpu, engine="fused")
print(answered(detector.detect(paths)), flush=True)
in_child(lambda: detector.detect(paths))
in_child(lambda: detector.close())
in_child(lambda: answered(Detector(model, use_gpu=use_gpu).detect(paths)))
for method in detector.stream, detector.detect_iter:
    next(results := method(itertools.repeat(b"")))
    in_child(lambda: list(results))
    results.close()
print(answered(detector.detect(paths)), flush=True)

if not (lingering := os.fork()):  # as a DataLoader's worker, with copies of all our sockets
    signal.alarm(60)
    signal.pause()
detector.close()
print(os.waitpid(lingering, os.WNOHANG)[0])
os.kill(lingering, signal.SIGKILL)
"""
    anew = "3" if use_gpu == "no" else "refused"  # never the CPU in place of the parent's GPU
    assert run(program, use_gpu) == ["3", "refused", "None", anew, "refused", "refused", "3", "0"]


def test_a_thread_may_outlive_the_main_one_and_need_not_close_it(run):
    program = """
detector = Detector(model, use_gpu="no")
large = open(paths[0], "rb").read() + bytes(2 << 20)

def late():
    threading.main_thread().join()
    print(answered(detector.detect([*paths, large])), answered(detector.stream(paths)))
    detector.close()
    global unclosed
    unclosed = Detector(model, use_gpu="no")
    print(answered(unclosed.detect(paths)))

threading.Thread(target=late).start()
"""
    assert run(program) == ["4", "3", "3"]
