"""Valid and damaged files under compute-sanitizer."""

import shutil
import subprocess
import sys

import pytest

from tests.support.material import ROOT

SAMPLE = [
    "tests/preprocess/jpeg/test_exact.py::test_what_pillow_writes",
    "tests/preprocess/jpeg/test_exact.py::test_every_sampling_at_sizes_around_the_mcu",
    "tests/preprocess/jpeg/test_exact.py::test_small_batches_which_are_described_another_way",
    "tests/preprocess/jpeg/test_progressive.py::test_what_pillow_writes",
    "tests/preprocess/jpeg/test_progressive.py::test_random_scripts_samplings_restarts_and_tables",
    "tests/preprocess/jpeg/test_fuzz.py::test_a_sample_of_mutants",
]
WHOLE_FILES = [
    "tests/preprocess/jpeg/test_exact.py::test_the_public_test_files",
    "tests/preprocess/jpeg/test_exact.py::test_photos[None]",
    "tests/preprocess/jpeg/test_flat.py::test_flat_frames[4:2:0]",
]


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_is_clean(tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    tests = SAMPLE + WHOLE_FILES if tool == "memcheck" else SAMPLE
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "10"]
    command += [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    print(run.stdout[-6000:], run.stderr[-2000:])
    assert run.returncode == 0
    assert "SUMMARY: 0 " in run.stdout
