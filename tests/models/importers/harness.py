"""Imports with the command, serves the bundles, and compares their boxes with a reference's."""

from contextlib import contextmanager

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageOps

import ssdserve
from ssdserve.scripts.local_server import local_server
from ssdserve.scripts.main import main

DEVICES = [pytest.param("no", id="cpu"), pytest.param("yes", id="gpu", marks=pytest.mark.gpu)]


def run_import(*arguments):
    return CliRunner().invoke(main, ["import", *map(str, arguments)], catch_exceptions=False)


def imported(source, out, *flags):
    """What a successful import printed."""
    result = run_import(source, "--out", out, *flags)
    assert result.exit_code == 0, result.output
    return result.stdout


def refused(source, folder, *flags):
    """The error of an import that must fail, and leave nothing behind."""
    before = set(folder.rglob("*"))
    result = run_import(source, "--out", folder / "refused", *flags)
    assert result.exit_code != 0, result.output
    assert set(folder.rglob("*")) == before
    return result.stderr


def write_labels(folder, *names):
    path = folder / f"labels-{len(names)}.txt"
    path.write_text("\n".join(names))
    return path


@contextmanager
def serving(bundles, use_gpu):
    # Each batch size is warmed on the GPU; two show that the batch axis is free.
    flags = "--model", bundles, "--use-gpu", use_gpu, "--workers", "1", "--max-batch", "2"
    with local_server(*flags) as server, ssdserve.Client(server.address) as client:
        yield client


def pixels_of(path):
    with Image.open(path) as photo:
        return np.array(ImageOps.exif_transpose(photo).convert("RGB"))


def served_rows(client, photos, model, **options):
    """For each photo, rows as a reference gives them."""
    return [rows_of(each) for each in client.detect(photos, model=model, **options)]


def rows_of(result):
    size = np.array([result.width, result.height])
    points = [np.ravel(each.keypoints / size) for each in result.detections if each.keypoints]
    parts = result.boxes / np.tile(size, 2), result.scores, result.class_ids
    return np.column_stack([*parts, points] if points else parts)


def count_matches(expected, found, threshold, iou=0.95, score=0.02):
    """(matched, all) of the boxes clear of the threshold. Missing, moved and extra count once."""
    matched = total = 0
    for theirs, ours in zip(expected, found, strict=True):
        theirs = np.hstack([theirs[:, :4].clip(0, 1), theirs[:, 4:]])
        theirs = theirs[(theirs[:, 2:4] > theirs[:, :2]).all(axis=1)]
        a, b = theirs[:, None], ours[None]
        sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
        common = sides.clip(0).prod(axis=-1)
        areas = [(each[..., 2:4] - each[..., :2]).prod(axis=-1) for each in (a, b)]
        same = common >= iou * (areas[0] + areas[1] - common)
        same &= (np.abs(a[..., 4] - b[..., 4]) <= score) & (a[..., 5] == b[..., 5])
        hits = same[theirs[:, 4] > threshold + score].any(axis=1)
        extra = ~same[:, ours[:, 4] > threshold + score].any(axis=0)
        matched += hits.sum()
        total += hits.sum() + max((~hits).sum(), extra.sum())
    return int(matched), int(total)


def assert_same_boxes(expected, found, threshold, at_least):
    matched, total = count_matches(expected, found, threshold)
    print(f"{matched} of {total} boxes matched on {len(found)} photos")
    assert total >= at_least, "too few boxes to judge by"
    assert matched >= 0.98 * total


def assert_same_keypoints(expected, found, at_least):
    """Of each box that is also ours, within 2% of its longer side."""
    errors = []
    for theirs, ours in zip(expected, found, strict=True):
        for row in theirs if len(ours) else ():
            apart = (
                np.abs(ours[:, :4] - row[:4].clip(0, 1)).max(axis=1) / (row[2:4] - row[:2]).max()
            )
            if apart.min() < 0.02:
                errors.append(
                    np.abs(ours[apart.argmin(), 6:] - row[6:]).max() / (row[2:4] - row[:2]).max()
                )
    print(f"{len(errors)} sets of keypoints, at most {max(errors):.2%} of a side apart")
    assert len(errors) >= at_least
    assert np.mean(np.less(errors, 0.02)) >= 0.98
