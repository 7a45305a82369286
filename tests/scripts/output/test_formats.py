"""Every output, read back by its usual reader, against `Result.to_dict`."""

import csv
import json
import random

import numpy as np
import pytest
from pycocotools.coco import COCO

from ssdserve import (
    Box,
    DetectError,
    Detection,
    ErrorCode,
    ModelInfo,
    Options,
    Point,
    ResultBatch,
)
from ssdserve.schema.rows import Classes, Place, row_dtype
from ssdserve.scripts.archive.journal import Journal
from ssdserve.scripts.output import coco_file, json_lines, spreadsheet
from ssdserve.scripts.output.terminal import table_rows
from tests.support.results import result_of

CLASSES = [("cat", 7), ('=1+1;"x"', 0), ("猫, big", 90)]
MODEL = ModelInfo("m", "v1", *zip(*CLASSES, strict=True), 300, 300, Options(), "cpu")
NAMES = ["a.jpg", "@SUM(A1).jpg", " -1.jpg", "'a.jpg", 'new\nline;=2,".jpg', "é\udcff.jpg"]


@pytest.fixture(params=range(4))
def results(request):
    """Plain, and with every optional field."""
    seed = request.param
    rng, full = np.random.default_rng(seed), seed % 2
    results = []
    for index in range(60):
        id = f"{NAMES[index % 6]}{index}"
        rows = np.zeros(rng.integers(4), row_dtype(2 * full))
        rows["box"] = np.sort(rng.integers(0, 5000, (len(rows), 4)) / rng.choice([8, 7]))
        rows["score"], rows["column"] = rng.random(len(rows)), rng.integers(3, size=len(rows))
        zones = [("a", "b,c")[: rng.integers(3)] for _ in rows] * full
        if full:
            rows["crop"] = rng.integers(2, size=len(rows))
            rows["keypoints"] = rng.random((len(rows), 2, 2)) * 600
        places = [Place(("door", "+yard")[c], z) for c, z in zip(rows["crop"], zones, strict=False)]
        columns = np.array([(640, 480)]), np.array([0, len(rows)]), rows, Classes(CLASSES)
        good = ResultBatch([id], *columns, [("m", "v1")], {}, {0} if index == 3 else (), places)[0]
        bad = ResultBatch.failed([id], DetectError(ErrorCode.CORRUPT_IMAGE, "it is 坏"))[0]
        results.append(bad if index % 7 == 0 else good)
    return results


@pytest.fixture
def written(results, tmp_path):
    def written(module):
        cuts = [0, 1, *sorted(random.Random(0).sample(range(2, 60), 12)), 60]
        with Journal(tmp_path / "partial") as journal:
            journal.start({})
            for part in map(results.__getitem__, map(slice, cuts, cuts[1:])):
                journal.add(ResultBatch.join([each._batch for each in part]), None)
            batches = (batch for batch, _ in journal.resume(("m", "v1")))
            module.write(tmp_path / "out", batches, model=MODEL, sources=["."])
        return tmp_path / "out"

    return written


def as_text(id):
    return id.replace("\udcff", "\\udcff")


def test_json_lines(results, written):
    lines = written(json_lines).read_text().splitlines()
    assert lines == [json.dumps(result.to_dict()) for result in results]


def test_parquet(results, written, monkeypatch):
    pq = pytest.importorskip("pyarrow.parquet")
    from ssdserve.scripts.output import parquet

    monkeypatch.setattr(parquet, "_GROUP_BYTES", 3000)
    monkeypatch.setattr(parquet, "_JOINED_PHOTOS", 7)
    for row, result in zip(pq.read_table(written(parquet)).to_pylist(), results, strict=True):
        assert row.pop("id") == as_text(result.id)
        assert (row["model"], row["model_version"], row["partial"]) == ("m", "v1", result.partial)
        if result.error:
            assert row["error"] == {"code": "corrupt_image", "message": "it is 坏"}
            assert row["detections"] is row["width"] is None
            continue
        assert (row["error"], row["width"], row["height"]) == (None, 640, 480)
        assert [tuple(each.values()) for each in row["detections"]] == [
            (
                d.label,
                d.class_id,
                d.score,
                [*d.box],
                d.region,
                [*d.zones],
                [*map(list, d.keypoints)],
            )
            for d in result.detections
        ]


def test_csv(results, written):
    with written(spreadsheet).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [cell for row in rows for cell in row.values() if cell.strip()[:1] in [*"=+-@"]] == []
    wanted = [
        (result, found)
        for result in results
        for found in result.to_dict().get("detections") or [None]
    ]
    for row, (result, found) in zip(rows, wanted, strict=True):
        assert row["id"].removeprefix("'") == as_text(result.id)
        assert row["error"] == ("corrupt_image: it is 坏" if result.error else "")
        assert row["label"].removeprefix("'") == (found["label"] if found else "")
        if found:
            numbers = [float(row[name]) for name in ("class_id", "score", "x1", "y1", "x2", "y2")]
            assert numbers == [found["class_id"], found["score"], *found["box"]]
            assert row["region"].removeprefix("'") == found.get("region", "")
            for name in ("zones", "keypoints"):
                assert json.loads(row[name] or "null") == found.get(name)


def test_coco(results, written):
    index = COCO(written(coco_file))
    good = [result for result in results if not result.error]
    assert [each["file_name"] for each in index.dataset["errors"]] == [r.id for r in results[::7]]
    assert len(index.anns) == sum(len(result.detections) for result in good)
    for image, result in zip(index.dataset["images"], good, strict=True):
        assert (image["file_name"], image["width"], image["height"]) == (result.id, 640, 480)
        boxes = index.loadAnns(index.getAnnIds(image["id"]))
        for box, wanted, found in zip(boxes, result.to_coco(0), result.detections, strict=True):
            assert index.cats[box["category_id"]]["name"] == found.label
            assert box["bbox"] == pytest.approx(wanted["bbox"], abs=0.011)
            points = np.reshape(box.get("keypoints", []), (-1, 3))[:, :2]
            assert points == pytest.approx(np.reshape(found.keypoints, (-1, 2)), abs=0.01)


def test_the_table_shows_zones_and_keypoints():
    points = Point(5, 6), Point(7, 8)
    found = Detection("cat", 1, 0.5, Box(1, 2, 3, 4), None, points, ("door", "yard"))
    result = result_of("", 9, 9, [found])
    assert table_rows(result).endswith("4.0  zones: door, yard  keypoints: 5.0,6.0 7.0,8.0\n")
