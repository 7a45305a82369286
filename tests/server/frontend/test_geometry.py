"""Orientation, flips, regions and tiles, against pictures turned and cut by Pillow and NumPy."""

import itertools
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageOps

from ssdserve.options import Tiles
from tests.server.boxes import EVERY_BOX, assert_same, rows
from tests.support import image_files as files

WIDTH, HEIGHT = 120, 80
PICTURE = files.picture(WIDTH, HEIGHT, seed=3)
FLIPS = list(itertools.product((False, True), repeat=2))


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(data))))


def seen_in(server, pixels, crop, flips=(False, False), model=None):
    """What a client would get by cutting and flipping the picture, and moving the boxes back."""
    x1, y1, x2, y2 = crop
    cut = pixels[y1:y2, x1:x2][:: -1 if flips[1] else 1, :: -1 if flips[0] else 1]
    found = rows(server.client.detect(cut, model, **EVERY_BOX)[0].detections)
    if flips[0]:
        found[:, [2, 4]] = x2 - x1 - found[:, [4, 2]]
    if flips[1]:
        found[:, [3, 5]] = y2 - y1 - found[:, [5, 3]]
    return found + np.array([0, 0, x1, y1, x1, y1])


@pytest.mark.parametrize("order", "<>")
def test_every_orientation_gives_the_upright_pictures_boxes(server, order):
    turned = [files.turned_jpeg(PICTURE, n, order) for n in range(1, 9)]
    turned += [files.turned_jpeg(PICTURE, n, order, progressive=True) for n in range(1, 9)]
    for data, result in zip(turned, server.client.detect(turned, **EVERY_BOX), strict=True):
        assert (result.width, result.height) == (WIDTH, HEIGHT)
        assert_same(rows(result.detections), seen_in(server, upright(data), (0, 0, WIDTH, HEIGHT)))


@pytest.mark.parametrize("model", ["tiny", "boxed"])
@pytest.mark.parametrize("flips", FLIPS)
def test_flips_and_regions_leave_boxes_in_the_frame_that_was_sent(server, flips, model):
    crops = {"100% door": (12, 8, 72, 76), "drive": (30, 20, 120, 60)}
    regions = {name: np.divide(crop, (WIDTH, HEIGHT) * 2) for name, crop in crops.items()}
    options = {"flip_horizontal": flips[0], "flip_vertical": flips[1], **EVERY_BOX}
    for orientation in range(1, 9):
        data = files.turned_jpeg(PICTURE, orientation)
        (whole,) = server.client.detect(data, model, **options)
        expected = seen_in(server, upright(data), (0, 0, WIDTH, HEIGHT), flips, model)
        assert_same(rows(whole.detections), expected)
        assert {d.region for d in whole.detections} == {None}
        (parts,) = server.client.detect(data, model, regions=regions, **options)
        assert list(parts.scores) == sorted(parts.scores, reverse=True)
        for name, crop in crops.items():
            ours = rows([d for d in parts.detections if d.region == name])
            assert_same(ours, seen_in(server, upright(data), crop, flips, model))


def test_a_letterboxs_boxes_are_those_of_the_padded_picture(server):
    pixels = np.asarray(files.picture(48, 32))
    padded = np.pad(pixels, ((8, 8), (0, 0), (0, 0)))
    expected = seen_in(server, padded, (0, 0, 48, 48), model="tiny")
    expected[:, [3, 5]] = (expected[:, [3, 5]] - 8).clip(0, 32)
    (result,) = server.client.detect(pixels, "boxed", **EVERY_BOX)
    assert_same(rows(result.detections), expected[expected[:, 5] > expected[:, 3]])


def test_tiles_give_boxes_of_their_crops_in_the_originals_frame(server):
    data = files.turned_jpeg(PICTURE, 6)
    # Three of 60 and two of 53.3 pixels, each half covered by the next.
    crops = [(x, y1, x + 60, y2) for x in (0, 30, 60) for y1, y2 in ((0, 53), (27, 80))]
    whole = seen_in(server, upright(data), (0, 0, WIDTH, HEIGHT))
    candidates = np.concatenate([whole, *(seen_in(server, upright(data), c) for c in crops)])
    (result,) = server.client.detect(data, tiles=Tiles(2, 3, 0.5), **EVERY_BOX)
    ours = rows(result.detections)
    ours = ours[ours[:, 1] > 0.12]
    # Merging may drop a box, or join two that a seam cut; no edge and no score is new.
    near = np.abs(ours[:, None] - candidates) <= [0, 0.015, 0.5, 0.5, 0.5, 0.5]
    assert (near[..., :1] & near).any(axis=1).all()
    from_tiles = near[:, len(whole) :].all(axis=2).any(axis=1)
    assert from_tiles.sum() > 10
    assert near[:, : len(whole)].all(axis=2).any()

    (merged,) = server.client.detect(data, tiles=(2, 3), max_detections=1000)
    (best,) = server.client.detect(data, tiles=(2, 3), max_detections=4)
    assert len(merged.detections) < len(candidates)
    assert len(best.detections) == 4
    assert server.client.detect(data, tiles=(1, 1)) == server.client.detect(data)


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (65_500, 1), (1, 65_500)])
@pytest.mark.parametrize("model", ["tiny", "boxed"])
def test_any_shape_may_be_cut_up(server, size, model):
    data = files.saved(files.picture(*size))
    sliver = {"corner": (0.99999, 0.99999, 1, 1)}
    for options in ({}, {"tiles": (3, 3)}, {"regions": sliver}):
        (result,) = server.client.detect(data, model, min_score=0.01, **options)
        assert (result.width, result.height) == size
        assert ((result.boxes >= 0) & (result.boxes <= size * 2)).all()


def test_the_most_tiles_span_several_batches(server):
    small, data = files.saved(PICTURE), files.saved(files.picture(400, 300))
    results = server.client.detect([small, data, small], tiles=(8, 8), max_detections=20)
    assert [len(result.detections) for result in results] == [20] * 3
    assert results[0].detections == results[2].detections != results[1].detections


def test_an_unset_cap_grows_with_the_crops_and_a_set_one_holds(server):
    data, cap = files.saved(PICTURE), server.client.list_models().models[0].defaults.max_detections
    options = {"min_score": 0.0, "iou_threshold": 1.0}
    regions = {"left": (0, 0, 0.5, 1), "right": (0.5, 0, 1, 1)}

    def count(**more):
        return len(server.client.detect(data, **options, **more)[0].detections)

    assert (count(), count(regions=regions)) == (cap, 2 * cap)
    assert cap < count(tiles=Tiles(2, 2)) <= 5 * cap
    assert count(regions=regions, max_detections=cap) == cap
