"""`DetectBatch` gives the table of `detect --out X.parquet`, alone and on a cluster."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from ssdserve import DetectError
from tests.support.material import ROOT

pq = pytest.importorskip("pyarrow.parquet")


@pytest.fixture
def sources(photo, tmp_path):
    """Eight shards, a loose photo and a broken one."""
    for seed in range(24):
        photo(f"{seed % 8}/{seed}.jpg", seed)
    (tmp_path / "empty.jpg").touch()
    shards = [shutil.make_archive(tmp_path / f"{n}", "tar", tmp_path / f"{n}") for n in range(8)]
    return [*shards, str(photo("a.jpg")), str(tmp_path / "empty.jpg")]


@pytest.fixture
def wanted(sources, detect):
    detect(*sources, "--min-score", 0.6, "--out", "wanted.parquet", status=1)
    return pq.read_table("wanted.parquet")


def test_paths_or_bytes_in_any_batch_format(sources, wanted, tiny_model):
    import pyarrow as pa

    from ssdserve.scripts.archive.ray_data import DetectBatch

    detect_batch = DetectBatch(tiny_model, "no", min_score=0.6)
    files = {"path": sources[-2:], "bytes": [Path(name).read_bytes() for name in sources[-2:]]}
    assert detect_batch({"path": np.array(sources)}) == wanted
    assert detect_batch(pa.table(files)) == detect_batch(files) == wanted[-2:]


def test_a_passing_failure_is_outwaited_and_a_lasting_one_raised(
    sources, tiny_model, publisher, monkeypatch
):
    pytest.importorskip("fsspec")
    from ssdserve.scripts.archive import ray_data

    monkeypatch.setattr(ray_data, "FIRST_PAUSE", 0.01)
    detect_batch = ray_data.DetectBatch(tiny_model, "no")
    paths = [sources[0], publisher.publish("a.tar", Path(sources[1]).read_bytes()).url]
    wanted = detect_batch({"path": paths})
    publisher.faults["/a.tar"] = ["busy"] * 7
    assert (detect_batch({"path": paths}), len(wanted)) == (wanted, 6)
    monkeypatch.setattr(ray_data, "PATIENCE_SECONDS", 0)
    publisher.faults["/a.tar"] = ["busy"] * 7
    with pytest.raises(DetectError, match="503"):
        detect_batch({"path": paths})


@pytest.mark.timeout(600)
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_two_nodes_of_which_one_is_killed(sources, wanted, tiny_model):
    from tests.server.protocols.test_ray import environment_in

    command = [sys.executable, "-P", Path(__file__).with_name("ray_job.py"), tiny_model, *sources]
    # Not tmp_path: the names of Ray's sockets must stay under 108 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        env = environment_in(Path(home)) | {"PYTHONPATH": str(ROOT)}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            try:
                said = process.communicate()[0]
            finally:
                process.terminate()  # Ray's exit hook ends every node's processes
    assert (process.returncode, "killed" in said) == (0, True)
    assert pq.read_table("boxes").sort_by("id") == wanted.sort_by("id")
