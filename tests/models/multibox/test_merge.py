"""Merging the answers of regions and tiles: what it means, and the kernel against the host."""

import numpy as np
import pytest

from ssdserve.models.multibox import host_merge
from ssdserve.models.multibox.descriptors import DETECTION, GROUP, RULE, Nms
from ssdserve.schema.rows import row_dtype
from tests.models.multibox.cases import assert_same, make_rule


def on_gpu(images):
    """`images` holds the arguments of one `host_merge.merge` each."""
    import cupy

    from ssdserve.gpu.workspace import Workspace
    from ssdserve.models.multibox.merge import merge

    parts = [part for found, _, _ in images for part in found]
    rules = np.concatenate([rules for _, rules, _ in images])
    stride = int(rules["max_detections"].max())
    dtype = parts[0].dtype
    rows = np.full((len(parts), stride * dtype.itemsize), 0x7E, np.uint8).view(dtype)
    for row, part in zip(rows, parts, strict=True):
        row[: len(part)] = part
    groups = np.array([(0, len(found), tiled) for found, _, tiled in images], GROUP.dtype)
    groups["first"] = groups["count"].cumsum() - groups["count"]

    workspace, stream = Workspace(cupy.empty(16 << 20, np.uint8)), cupy.cuda.Stream()
    counts = np.array([len(part) for part in parts], np.int32)
    addresses = [workspace.upload(array, stream) for array in (rules, rows, counts)]
    rows_at, counts_at = merge(
        groups, *addresses, stride, workspace, stream, (dtype.itemsize - DETECTION.size) // 8
    )
    rows = workspace.download(rows_at, len(images) * stride, dtype, stream)
    counts = workspace.download(counts_at, len(images), counts.dtype, stream)
    stream.synchronize()
    return [row[:n].copy() for row, n in zip(rows.reshape(-1, stride), counts, strict=True)]


def random_image(rng, crops, limit, tiled, keypoints=0):
    """Boxes lie on a coarse grid and scores take few values, so that both tie."""
    nms, iou = rng.integers(len(Nms)), rng.choice([0, 0.25, 0.5, 1])
    found, rules = [], np.zeros(crops, RULE.dtype)
    for crop in range(crops):
        corner = rng.integers(0, 3, 2) * 80
        window = np.array([*corner, *(corner + 160)] if crop else [0, 0, 320, 320])
        rules[crop] = make_rule(nms, limit, iou=iou, window=window)
        part = np.zeros(rng.choice([0, limit, rng.integers(limit + 1)]), row_dtype(keypoints))
        start = rng.integers(window[:2] // 16, window[2:] // 16, (len(part), 2)) * 16
        end = np.minimum(start + rng.integers(1, 9, start.shape) * 16, window[2:])
        part["box"] = np.hstack([start, end])
        part["score"] = -np.sort(-rng.integers(0, 32, len(part))) / 32
        part["column"] = rng.integers(3, size=len(part))
        if keypoints:
            part["keypoints"] = rng.uniform(0, 320, part["keypoints"].shape)
        found.append(part)
    return found, rules, tiled


# The whole frame and three tiles side by side, which overlap by 20 pixels.
WINDOWS = [(0, 0, 260, 100), (0, 0, 100, 100), (80, 0, 180, 100), (160, 0, 260, 100)]


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.kernels)])
def merged(request):
    """From and to tuples of (crop, x1, x2, score, column); all boxes are as tall as each other."""

    def run(*boxes, tiled=True, **rule):
        rows = [((x1, 20, x2, 80), score, column, 0) for _, x1, x2, score, column in boxes]
        rows, crops = np.array(rows, DETECTION.dtype), np.array([box[0] for box in boxes])
        rules = np.array([make_rule(window=window, **rule) for window in WINDOWS], RULE.dtype)
        image = [rows[crops == crop] for crop in range(len(WINDOWS))], rules, tiled
        found = on_gpu([image])[0] if request.param == "gpu" else host_merge.merge(*image)
        return [(crop, box[0], box[2], score, col) for box, score, col, crop in found.tolist()]

    return run


def test_regions_are_ranked_together_and_never_suppress_each_other(merged):
    boxes = [(2, 85, 95, 0.75, 0), (0, 85, 95, 0.5, 0), (1, 85, 95, 0.5, 0)]
    assert merged(*boxes[::-1], tiled=False) == boxes
    assert merged(*boxes, tiled=False, max_detections=2) == boxes[:2]
    assert merged() == []


def test_an_object_that_two_tiles_see_is_reported_once(merged):
    best = (2, 84, 95, 0.75, 0)
    assert merged(best, (1, 85, 95, 0.5, 0)) == [best]
    assert merged(best, other := (1, 85, 95, 0.5, 1)) == [best, other]
    assert merged(best, other, nms=Nms.AGNOSTIC) == [best]


def test_the_halves_of_an_object_on_a_seam_become_one_box(merged):
    halves = (1, 50, 99, 0.75, 0), (2, 81, 140, 0.5, 0)
    assert merged(*halves) == merged(*halves, max_detections=1) == [(1, 50, 140, 0.75, 0)]


def test_an_object_across_three_tiles_becomes_one_box(merged):
    parts = (1, 50, 100, 0.75, 0), (2, 80, 180, 0.625, 0), (3, 160, 230, 0.5, 0)
    assert merged(*parts) == [(1, 50, 230, 0.75, 0)]


def test_a_part_and_the_whole_frames_box_give_the_whole_whichever_scores_higher(merged):
    assert merged((1, 50, 100, 0.75, 0), (0, 48, 230, 0.5, 0)) == [(1, 50, 230, 0.75, 0)]
    assert merged((1, 50, 100, 0.5, 0), (0, 48, 230, 0.75, 0)) == [(0, 48, 230, 0.75, 0)]


def test_a_much_weaker_part_does_not_stretch_a_box(merged):
    assert merged((1, 50, 100, 0.75, 0), (2, 80, 140, 0.25, 0)) == [(1, 50, 100, 0.75, 0)]


def test_a_small_object_inside_a_large_ones_box_stays(merged):
    boxes = [(0, 10, 250, 0.75, 0), (2, 110, 130, 0.5, 0)]
    assert merged(*boxes) == boxes


def test_what_fits_in_a_tile_is_left_to_the_tile(merged):
    assert merged((0, 10, 70, 0.75, 0), (1, 20, 60, 0.5, 0)) == [(1, 20, 60, 0.5, 0)]


@pytest.mark.parametrize("device", ["host", pytest.param("gpu", marks=pytest.mark.kernels)])
def test_keypoints_come_from_the_tile_that_shows_the_whole_object(device):
    cut, whole = (
        ((85, 20, 100, 80), 0.75, 0, 0, [(99, 50)]),
        ((85, 20, 130, 80), 0.5, 0, 0, [(120, 50)]),
    )
    parts = [np.array(rows, row_dtype(1)) for rows in ([], [cut], [whole], [])]
    image = parts, np.array([make_rule(window=each) for each in WINDOWS], RULE.dtype), True
    (found,) = on_gpu([image])[0] if device == "gpu" else host_merge.merge(*image)
    assert (found["score"], found["box"][2], found["keypoints"].tolist()) == (
        0.75,
        130,
        [[120, 50]],
    )


def check(images):
    for ours, image in zip(on_gpu(images), images, strict=True):
        assert_same(ours, host_merge.merge(*image))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_batches(seed):
    rng = np.random.default_rng(seed)
    shapes = [(1, 9, False), (3, 20, False), (5, 1, True), (10, 12, True), (4, 70, True)]
    check([random_image(rng, *shape, keypoints=seed % 3 * 3) for shape in shapes])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_the_most_crops_and_boxes(seed):
    rng = np.random.default_rng(seed)
    for tiled in (True, False):
        check([random_image(rng, 65, 1000, tiled, 5 * seed)])
