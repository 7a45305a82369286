"""Tiling finds the objects of photos that are shown nine to a picture, through a real server."""

import json
import subprocess
import sys

import pytest

from ssdserve.scripts.local_server import local_server
from tests.support.material import photos, shared
from tests.support.mosaics import SIDE, build_mosaics


def ssdserve(*arguments):
    command = [sys.executable, "-m", "ssdserve", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.long
@pytest.mark.parametrize("use_gpu", ["no", pytest.param("yes", marks=pytest.mark.gpu)])
def test_tiles_reach_four_fifths_of_the_single_photos_map(tmp_path, use_gpu):
    pytest.importorskip("pycocotools")
    if len(photos()) != 250:
        pytest.skip("needs all 250 COCO photos")
    source, model = shared("models/ssd_mobilenet_v1_coco"), tmp_path / "ssd"
    labels = source / "labelmap.txt"
    ssdserve("import", source / "detect.tflite", "--labels", labels, "--out", model)
    annotations = tmp_path / "mosaics.json"
    annotations.write_text(json.dumps(build_mosaics(tmp_path)))

    with local_server("--model", model, "--use-gpu", use_gpu, "--workers", "1") as server:

        def mean_ap(images, truth, *options):
            data = "--images", images, "--annotations", truth, "--server", server.address
            return json.loads(ssdserve("evaluate", *data, *options, "--json"))["mAP"]

        single = mean_ap(shared("coco/images"), shared("coco/instances.json"))
        room = "--max-detections", 100 * SIDE**2  # as many boxes a photo as the single ones get
        whole = mean_ap(tmp_path, annotations, *room)
        tiled = mean_ap(tmp_path, annotations, *room, "--tiles", f"{SIDE}x{SIDE}")
    print(f"mAP {single} on single photos; on mosaics {whole}, and {tiled} with tiles")
    assert tiled >= 0.8 * single > 2 * whole
