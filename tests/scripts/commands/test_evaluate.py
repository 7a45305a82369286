"""`ssdserve evaluate`, against pycocotools used directly."""

import json
import resource
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ssdserve import Client
from tests.conftest import HAS_GPU
from tests.support.material import shared

CATEGORIES = {"cat": 70, "dog": 80, "bird": 90}  # not the model's own numbers


@pytest.fixture
def truth(photo, tiny_server):
    """Four photos, annotated with what the model finds in them."""
    paths = [photo(f"images/{seed}.jpg", seed) for seed in range(4)]
    with Client(tiny_server) as client:
        results = client.detect(paths, nms="per_class")
    boxes = [row for id, result in enumerate(results) for row in result.to_coco(id, CATEGORIES)]
    return {
        "info": {},
        "images": [
            {"id": id, "file_name": path.name, "width": 160, "height": 120}
            for id, path in enumerate(paths)
        ],
        "annotations": [
            {**box, "id": id, "area": box["bbox"][2] * box["bbox"][3], "iscrowd": 0}
            for id, box in enumerate(boxes, 1)
        ],
        "categories": [{"id": id, "name": name} for name, id in CATEGORIES.items()],
    }


@pytest.fixture
def evaluate(run, truth, tiny_server):
    def evaluate(*flags, status=0, encoding="utf-8"):
        Path("truth.json").write_text(json.dumps(truth), encoding)
        given = ("--images", "images", "--annotations", "truth.json", "--server", tiny_server)
        return run("evaluate", *given, *flags, status=status)

    return evaluate


def scores(outcome):
    return json.loads(outcome.stdout)


def test_the_scores_are_pycocotools(evaluate, truth):
    for index, box in enumerate(truth["annotations"]):
        box["bbox"][0] += index % 7
        box["iscrowd"] = int(index % 11 == 0)
    ours = scores(evaluate("--json", "--save-detections", "found.json"))

    def reference(categories):
        index = COCO("truth.json")
        evaluation = COCOeval(index, index.loadRes("found.json"), "bbox")
        evaluation.params.catIds = categories
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        return [None if value < 0 else round(100 * value, 2) for value in evaluation.stats[:6]]

    assert 10 < ours["mAP"] < 90
    assert list(ours.values())[:6] == reference(list(CATEGORIES.values()))
    assert ours["AP by class"] == {name: reference([id])[0] for name, id in CATEGORIES.items()}
    assert ["mAP", f"{ours['mAP']:.2f}"] in map(str.split, evaluate().stdout.splitlines())


def test_annotations_as_labelling_tools_write_them(evaluate, truth):
    for image in truth["images"]:
        image.update(id=f"photo{image['id']}", file_name=f"C:\\work\\{image['file_name']}")
    for index, box in enumerate(truth["annotations"]):
        box.update(id=index, image_id=f"photo{box['image_id']}")
        del box["area"], box["iscrowd"]
    truth["categories"][0]["name"] = "Cat"
    truth["categories"].append({"id": 0, "name": "unicorn"})
    outcome = evaluate("--json", encoding="utf-8-sig")
    assert (scores(outcome)["mAP"], scores(outcome)["AP by class"]["unicorn"]) == (100, None)
    assert "no label for 1 categories" in outcome.stderr


def test_finding_nothing_scores_nothing(evaluate):
    assert scores(evaluate("--json", "--min-score", 1))["mAP"] == 0


def test_a_bad_photo_counts_as_empty(evaluate):
    Path("images/1.jpg").write_bytes(b"")
    outcome = evaluate("--json", status=1)
    assert (scores(outcome)["failed"], "1.jpg" in outcome.stderr) == (1, True)
    assert 0 < scores(outcome)["mAP"] < 100


def test_missing_photos_are_left_out_only_when_asked(evaluate):
    Path("images/1.jpg").unlink()
    assert "--skip-missing" in evaluate(status=1).stderr
    found = scores(evaluate("--json", "--skip-missing"))
    assert (found["mAP"], found["photos"]) == (100, 3)


def test_resized_photos_draw_a_warning(evaluate, truth):
    truth["images"][2]["width"] = 320
    assert "such as 2.jpg, are not of the annotated size" in evaluate().stderr


def test_saved_detections_are_scored_in_parts(evaluate, run):
    assert evaluate("--save-detections", "all.json", "--no-score").stdout == ""
    found = json.loads(Path("all.json").read_text())
    for odd in (0, 1):
        Path(f"{odd}.json").write_text(json.dumps([b for b in found if b["image_id"] % 2 == odd]))
    command = ("evaluate", "--annotations", "truth.json", "--json", "--detections", "0.json")
    whole = run(*command, "--detections", "1.json")
    assert (scores(whole)["mAP"], whole.stderr) == (100, "")
    assert "2 of 4 photos, such as 1.jpg, have no entry" in run(*command).stderr
    assert "repeats" in run(*command, "--detections", "all.json", status=1).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"categories": [{"id": 1, "name": "face"}]}, "none of tiny's labels (cat, dog, bird)"),
        ({"annotations": [{"image_id": 0, "category_id": 70}]}, "bbox"),
        ({"images": []}, "no photos"),
        ({"images": [{"id": 0, "file_name": f"{n}.jpg"} for n in (0, 1)]}, "image id 0 twice"),
    ],
)
def test_unusable_annotations_say_why(evaluate, truth, change, cause):
    truth.update(change)
    assert cause in evaluate(status=1).stderr


def test_the_annotations_are_never_overwritten(evaluate):
    assert "overwrite" in evaluate("--save-detections", "truth.json", status=2).stderr


def test_the_default_model_reaches_its_reference_accuracy(run, cache):
    source, coco = shared("models/ssd_mobilenet_v1_coco"), shared("coco")
    if len(list(coco.glob("images/*.jpg"))) != 250:
        pytest.skip("the reference figure is for all 250 photos")
    (cache / "downloads").mkdir(parents=True)
    for file in source.iterdir():
        (cache / "downloads" / file.name).symlink_to(file.resolve())
    flags = ("--images", coco / "images", "--annotations", coco / "instances.json")
    flags += ("--use-gpu", "yes" if HAS_GPU else "no")  # never the emulator
    assert 19.3 <= scores(run("evaluate", *flags, "--json"))["mAP"] <= 20.6


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_detections_that_cannot_be_saved_are_still_scored(evaluate):
    outcome = evaluate("--json", "--save-detections", "/dev/full", status=1)
    assert (scores(outcome)["mAP"], "cannot write /dev/full" in outcome.stderr) == (100, True)
    assert "cannot write" in evaluate("--save-detections", "absent/found.json", status=2).stderr


def test_a_failed_save_keeps_the_previous_file(evaluate):
    Path("found.json").write_text("previous")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    evaluate("--save-detections", "new.json", "--no-score")
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("new.json").stat().st_size - 1, limits[1]))
    try:
        outcome = evaluate("--save-detections", "found.json", "--no-score", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write found.json" in outcome.stderr
    assert (Path("found.json").read_text(), list(Path().glob(".partial*"))) == ("previous", [])
