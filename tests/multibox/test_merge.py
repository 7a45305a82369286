"""Merging the answers of regions and tiles: what it means, and the kernel against the host."""

import numpy as np
import pytest

from ssdserve.models.descriptors import DETECTION, GROUP, RULE, Nms
from ssdserve.models.multibox import host_merge
from tests.multibox.cases import assert_same, make_rule


def on_gpu(images):
    """`images` holds the arguments of one `host_merge.merge` each."""
    import cupy

    from ssdserve.models.multibox.merge import merge
    from ssdserve.workspace import Workspace

    parts = [part for found, _, _ in images for part in found]
    rules = np.concatenate([rules for _, rules, _ in images])
    stride = int(rules["max_detections"].max())
    rows = np.full((len(parts), stride * DETECTION.size), 0x7E, np.uint8).view(DETECTION.dtype)
    for row, part in zip(rows, parts, strict=True):
        row[: len(part)] = part
    groups = np.array([(0, len(found), tiled) for found, _, tiled in images], GROUP.dtype)
    groups["first"] = groups["count"].cumsum() - groups["count"]

    workspace, stream = Workspace(cupy.empty(16 << 20, np.uint8)), cupy.cuda.Stream()
    counts = np.array([len(part) for part in parts], np.int32)
    addresses = [workspace.upload(array, stream) for array in (rules, rows, counts)]
    rows_at, counts_at = merge(groups, *addresses, stride, workspace, stream)
    rows = workspace.download(rows_at, len(images) * stride, DETECTION.dtype, stream)
    counts = workspace.download(counts_at, len(images), counts.dtype, stream)
    stream.synchronize()
    return [row[:n].copy() for row, n in zip(rows.reshape(-1, stride), counts, strict=True)]


def random_image(rng, crops, limit, tiled):
    """Boxes lie on a coarse grid and scores take few values, so that both tie."""
    nms, iou = rng.integers(len(Nms)), rng.choice([0, 0.25, 0.5, 1])
    found, rules = [], np.zeros(crops, RULE.dtype)
    for crop in range(crops):
        corner = rng.integers(0, 3, 2) * 80
        window = np.array([*corner, *(corner + 160)] if crop else [0, 0, 320, 320])
        rules[crop] = make_rule(nms, limit, iou=iou, window=window)
        part = np.zeros(rng.choice([0, limit, rng.integers(limit + 1)]), DETECTION.dtype)
        start = rng.integers(window[:2] // 16, window[2:] // 16, (len(part), 2)) * 16
        end = np.minimum(start + rng.integers(1, 9, start.shape) * 16, window[2:])
        part["box"] = np.hstack([start, end])
        part["score"] = -np.sort(-rng.integers(0, 32, len(part))) / 32
        part["column"] = rng.integers(3, size=len(part))
        found.append(part)
    return found, rules, tiled


def check(images):
    for ours, image in zip(on_gpu(images), images, strict=True):
        assert_same(ours, host_merge.merge(*image))


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_batches(seed):
    rng = np.random.default_rng(seed)
    shapes = [(1, 9, False), (3, 20, False), (5, 1, True), (10, 12, True), (4, 70, True)]
    check([random_image(rng, *shape) for shape in shapes])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(3))
def test_the_most_crops_and_boxes(seed):
    rng = np.random.default_rng(seed)
    check([random_image(rng, 65, 1000, tiled) for tiled in (True, False)])
