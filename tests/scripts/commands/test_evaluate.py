"""`ssdserve evaluate`, against pycocotools used directly."""

import json
import resource
import shutil
import sys
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ssdserve import Client, SetupError
from ssdserve.scripts.accuracy.coco import Photo
from ssdserve.scripts.accuracy.photo_names import names_of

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
        (
            {"categories": [{"id": 1, "name": "face"}], "annotations": []},
            "none of tiny's labels (cat, dog, bird)",
        ),
        ({"annotations": [{"image_id": 0, "category_id": 70}]}, "bbox"),
        ({"images": []}, "no photos"),
        ({"images": [{"id": 0, "file_name": f"{n}.jpg"} for n in (0, 1)]}, "image id 0 twice"),
        ({"images": [{"id": n, "file_name": f"{n}.jpg"} for n in (0, "0")]}, "image id 0 twice"),
        ({"images": [{"id": 0, "file_name": "0.jpg"}]}, "have image ids that are not listed"),
        ({"categories": [{"id": 70, "name": "cat"}]}, "have category ids that are not listed"),
        ({"categories": [{"id": 70, "name": n} for n in "ab"]}, "category id 70 twice"),
        ({"categories": [{"id": n, "name": "cat"} for n in (70, 80, 90)]}, "two categories named"),
        ({"annotations": [{"image_id": 0, "category_id": 70, "bbox": [9, 9, -5, 5]}]}, "bbox[2]"),
    ],
)
def test_unusable_annotations_say_why(evaluate, truth, change, cause):
    truth.update(change)
    assert cause in evaluate(status=1).stderr


def test_the_annotations_are_never_overwritten(evaluate):
    assert "overwrite" in evaluate("--save-detections", "truth.json", status=2).stderr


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


@pytest.fixture
def score_file(run, truth):
    def score_file(content, *flags, status=0):
        Path("truth.json").write_text(json.dumps(truth))
        Path("found.json").write_text(json.dumps(content), "utf-16")  # as PowerShell saves it
        given = "--annotations", "truth.json", "--detections", "found.json", "--json"
        return run("evaluate", *given, *flags, status=status)

    return score_file


@pytest.mark.parametrize("key", ["image_id", "category_id"])
def test_an_id_written_as_text_is_the_same_id(evaluate, score_file, truth, key):
    for box in truth["annotations"][::2]:
        box[key] = str(box[key])
    assert scores(evaluate("--json"))["mAP"] == 100
    found = [box | {key: str(box[key])} for box in truth["annotations"]]
    assert scores(score_file(found))["mAP"] == 100
    found[3][key] = 12345
    said = score_file(found, status=1).stderr
    assert f"1 of the {len(found)} boxes in found.json" in said and "12345" in said


def test_an_unused_category_does_not_take_a_used_ones_name(evaluate, truth):
    truth["categories"] = [{"id": 0, "name": "cat"}, *truth["categories"], {"id": 1, "name": "dog"}]
    assert scores(evaluate("--json"))["AP by class"] == dict.fromkeys(CATEGORIES, 100)


def test_photos_of_one_name_are_told_apart_by_their_folders(evaluate, truth):
    for image in truth["images"]:
        Path("images", image["file_name"]).rename(f"{image['id']}.jpg")
        image["file_name"] = f"D:\\set\\camera{image['id']}\\frame.jpg"
    shutil.copy("0.jpg", "images/frame.jpg")
    assert "would both be scored against images/frame.jpg" in evaluate(status=1).stderr
    for id in range(4):
        Path(f"images/camera{id}").mkdir()
        Path(f"{id}.jpg").rename(f"images/camera{id}/frame.jpg")
    assert scores(evaluate("--json"))["mAP"] == 100


@pytest.mark.parametrize(
    ("flag", "expected"), [(None, 100), (300, 100), (100, 50.5), (50, 25.74), (5, 2.97)]
)
def test_as_many_boxes_count_as_were_asked_for_or_annotated(score_file, truth, flag, expected):
    box = {"image_id": 0, "category_id": 70, "score": 0.9}
    truth["annotations"] = [box | {"bbox": [20 * n, 0, 10, 10]} for n in range(200)]
    found = scores(score_file(truth["annotations"], *(["--max-detections", flag] if flag else [])))
    assert (found["mAP"], found["AP by class"]["cat"]) == (expected, expected)
    assert found["max_detections"] == (flag or 200)


def test_a_crowd_is_detected_and_scored_whole(evaluate, truth, tiny_server):
    options = {"min_score": 0.001, "nms": "per_class", "max_detections": 400}
    with Client(tiny_server) as client:
        (result,) = client.detect("images/0.jpg", **options)
    truth["images"][1:] = []
    truth["annotations"] = [b for b in result.to_coco(0, CATEGORIES) if min(b["bbox"][2:]) > 0]
    assert len(truth["annotations"]) > 100
    assert scores(evaluate("--json", "--min-score", 0.001))["mAP"] == 100


def test_options_that_cannot_apply_to_saved_detections_are_refused(score_file):
    assert "min_score cannot change" in score_file([], "--min-score", 0.5, status=2).stderr


def test_the_coco_file_of_detect_is_matched_by_names(detect, score_file, truth, photo):
    photo("images/0-unlisted.jpg")
    truth["images"].reverse()
    for image in truth["images"]:
        image["file_name"] = f"C:\\work\\{image['file_name']}"
    detect("images", "--nms", "per_class", "--out", "own.json")
    outcome = score_file(json.loads(Path("own.json").read_text()))
    assert scores(outcome)["mAP"] == 100 and "0-unlisted.jpg, are not in" in outcome.stderr

    Path("images/1.jpg").write_bytes(b"")
    detect("images", "--nms", "per_class", "--out", "less.json", status=1)
    found = scores(score_file(json.loads(Path("less.json").read_text()), status=1))
    assert found["failed"] == 1 and 0 < found["mAP"] < 100


@pytest.mark.parametrize(
    ("listed", "names", "expected"),
    [
        (["a/1.jpg", "b/1.jpg"], ["/x/b/1.jpg", "/x/a/1.jpg"], ["/x/a/1.jpg", "/x/b/1.jpg"]),
        (["a/1.jpg", "b/1.jpg"], ["x/b/1.jpg"], [None, "x/b/1.jpg"]),
        (["1.jpg", "b/1.jpg"], ["x/b/1.jpg", "x/1.jpg"], ["x/1.jpg", "x/b/1.jpg"]),
        (["a/1.jpg", "b/1.jpg"], ["1.jpg"], "would both be scored against 1.jpg"),
        (["1.jpg"], ["a/1.jpg", "b/1.jpg"], "could be a/1.jpg or b/1.jpg"),
    ],
)
def test_no_photo_is_taken_for_another_of_its_name(listed, names, expected):
    photos = [Photo(id, name) for id, name in enumerate(listed)]
    if isinstance(expected, str):
        with pytest.raises(SetupError, match=expected):
            names_of(photos, names)
    else:
        assert list(map(names_of(photos, names).get, photos)) == expected
