import gc
import json
import pickle
import random

import numpy as np
import pytest

from ssdserve import Box, DetectError, Detection, ErrorCode, Point, ResultBatch
from tests.support.results import batch_of, result_of

EMPTY = DetectError(ErrorCode.EMPTY_IMAGE, "empty")


def detections_of(chance, keypoints, placed):
    def number(most):
        return float(np.float32(chance.uniform(0, most)))

    return [
        Detection(
            *chance.choice([("cat", 16), ("ufo", 3), ("cat", 40)]),
            number(1),
            Box(*(number(4000) for _ in range(4))),
            chance.choice([None, "door"]) if placed else None,
            tuple(Point(number(99), number(99)) for _ in range(keypoints)),
            chance.choice([(), ("a",), ("a", "b")]) if placed else (),
        )
        for _ in range(chance.randrange(4))
    ]


@pytest.mark.parametrize("seed", range(20))
def test_joining_and_taking_keep_every_image_as_it_was(seed):
    chance, images = random.Random(seed), []
    for n in range(chance.randrange(2, 12)):
        found = detections_of(chance, seed % 3, chance.random() < 0.3)
        good = batch_of(str(n), n, 2 * n, found, chance.random() < 0.2, "m", chance.choice("ab"))
        failed = chance.random() < 0.2
        images.append((ResultBatch.failed([str(n)], EMPTY), None) if failed else (good, found))
    order = chance.choices(range(len(images)), k=chance.randrange(20))
    taken = ResultBatch.join([batch for batch, _ in images]).take(order)
    assert list(taken) == [images[n][0][0] for n in order]
    assert taken.to_dicts() == [result.to_dict() for result in taken]
    for n, result in zip(order, taken, strict=True):
        assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()
        if (found := images[n][1]) is not None:
            assert result.detections == found
            assert result.to_dict()["detections"] == [each.to_dict() for each in found]


def test_results_as_arrays_and_coco():
    found = (Detection("cat", 16, 0.75, Box(1, 2, 4, 8)), Detection("ufo", 3, 0.5, Box(0, 0, 1, 1)))
    result = result_of("a", 9, 9, found)
    result.boxes[:] = 0  # the caller's own copy
    assert result.boxes.tolist() == [[1, 2, 4, 8], [0, 0, 1, 1]]
    assert (result.scores.tolist(), result.class_ids.tolist()) == ([0.75, 0.5], [16, 3])
    assert result.labels == ["cat", "ufo"]
    assert json.loads(json.dumps(result.to_coco(5, {"cat": 17}))) == [
        {"image_id": 5, "category_id": 17, "bbox": [1, 2, 3, 6], "score": 0.75}
    ]
    assert [row["category_id"] for row in result.to_coco(5)] == [16, 3]
    assert result_of("empty").boxes.shape == (0, 4)


@pytest.mark.parametrize("view", ["detections", "boxes", "scores", "class_ids", "labels"])
def test_no_view_of_a_failure_looks_like_an_empty_scene(view):
    with pytest.raises(DetectError):
        getattr(ResultBatch.failed(["a"], EMPTY)[0], view)


def test_a_pickled_result_leaves_its_batch_behind():
    one = batch_of("a", 9, 9, [Detection("cat", 16, 0.75, Box(1, 2, 4, 8))])
    assert len(pickle.dumps(ResultBatch.join([one] * 1000)[-1])) < 2 * len(pickle.dumps(one[0]))


def test_a_detection_is_a_value_that_the_garbage_collector_never_scans():
    made = Detection("cat", 3, 0.5, box=Box(1, 2, 3, 4))
    (found,) = result_of(detections=[made]).detections
    assert found == made and hash(found) == hash(made)
    assert type(found.box) is Box and found.box.x2 == 3
    assert pickle.loads(pickle.dumps(found)).box == (1, 2, 3, 4)
    assert not gc.is_tracked(found)
    with pytest.raises(AttributeError):
        found.score = 1
