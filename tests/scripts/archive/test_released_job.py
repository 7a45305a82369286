"""A job that release 0.2.0 left half done goes on, and loses nothing.

`job_of_0.2.0/` holds the sources, the model, that release's journal after eight of the ten photos,
and its output of an uninterrupted run. A journal names its sources, so they are given below
/proc/self/cwd, which reads the same wherever the test runs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs /proc")

SOURCES = [f"/proc/self/cwd/{name}" for name in ("done.tar.gz", "photos", "half.zip")]
FLAGS = (
    "--model faces --use-gpu no --min-score 0.05 --max-detections 2 --region left=0,0,0.6,1 "
    "--region right=0.4,0,1,1 --zone top=0,0,1,0,1,0.6,0,0.6 --out out.jsonl"
)


def test_it_ends_with_the_rows_that_the_release_would_have_written(run, tmp_path):
    shutil.copytree(Path(__file__).with_name("job_of_0.2.0"), tmp_path, dirs_exist_ok=True)
    Path("photos/0.png").write_bytes(b"")  # so that its row can come only from the journal
    said = run("detect", *SOURCES, *FLAGS.split(), status=1).stderr
    assert "going on after 8 photos" in said and "1 of 10 photos failed" in said
    rows, wanted = (
        list(map(json.loads, Path(name).read_text().splitlines()))
        for name in ("out.jsonl", "whole.jsonl")
    )
    assert rows[:8] == wanted[:8]
    assert [row["id"] for row in rows[8:]] == [row["id"] for row in wanted[8:]]
    boxes = [[[d["box"] for d in row["detections"]] for row in each[8:]] for each in (rows, wanted)]
    np.testing.assert_allclose(*boxes, atol=0.1)
