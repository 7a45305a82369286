import json
import subprocess
import sys
from dataclasses import replace

import pytest

from ssdserve import Box, Detection
from ssdserve.errors import SetupError
from ssdserve.scripts.bench.one_caller import Calls, read_boxes, read_detections
from tests.support.results import result_of


def test_the_command_writes_a_suites_rows_beside_their_peer(setup, tmp_path):
    flags = (
        "--only",
        "client",
        "--use-gpu",
        "no",
        "--seconds",
        "0.1",
        "--json",
        tmp_path / "out.json",
    )
    given = "--model", setup.model, "--photos", setup.standard[0].parent
    command = [sys.executable, "-m", "ssdserve", "bench", *flags, *given]
    assert "no GPU" in subprocess.check_output(command, text=True)
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["card"], document["photos"], document["failures"]) == (None, 4, {})
    compared = {row["case"] for row in document["rows"] if row["ratio"]}
    assert compared == {"Client.detect, standard", "AsyncClient.detect, standard"}


def test_the_detector_suite(rows_of):
    rows = rows_of("detector")
    assert rows["Detector, reading .detections"].ratio > 0
    assert rows["Detector, one frame a call"].ours > 0


def test_the_inputs_suite(rows_of, setup):
    rows = rows_of("inputs", replace(setup, seconds=0.01))
    assert {case.split(",")[0] for case in rows} == {"Detector", "Client"}
    assert all(row.ratio for case, row in rows.items() if not case.endswith("bytes"))


@pytest.mark.parametrize("read", [read_boxes, read_detections])
def test_a_result_of_another_image_ends_a_measurement(read):
    def detect(images, **_):
        wrong = len(images) == 3
        boxes = [Box(0, 0, 9, 9 if wrong else image) for image in images]
        return [result_of(detections=[Detection("cat", 1, 0.5, box)]) for box in boxes]

    assert Calls(detect, [1, 2], 4, read=read).rate(0.001) > 0
    with pytest.raises(SetupError, match="changed"):
        Calls(detect, [1, 2], 3, read=read).rate(0.001)
    assert Calls(detect, [1, 2], 3, read=read, exact=False).rate(0.001) > 0


def test_the_cpu_suite(rows_of):
    (row,) = rows_of("cpu").values()
    assert "Pillow and ONNX Runtime" in row.peer_name and row.peer > 0


def test_the_progressive_suite(rows_of, setup):
    rows = rows_of("progressive", replace(setup, standard=setup.standard[:2]))
    assert {"Through gRPC, web mix", "Through gRPC, progressive"} < rows.keys()
