"""The ways in which a graph's last feature maps could be heads, going by their channels."""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations

import numpy as np

from ssdserve.models.importers.heads.raw import BINS, FACE_KEYPOINTS
from ssdserve.models.importers.heads.tail import Numbering, Tables


def guess_tables(maps: Numbering, keypoints: int | None) -> list[Tables]:
    """Rows run by level, cell and then anchor.

    Guesses that use more of the maps come first: objectness alone would pass for a class's score.
    """
    levels = [[maps.numbers(name)[0] for name in level] for level in _levels(maps)]
    guesses = [dict(_guesses(level, keypoints)) for level in levels]
    whole = []
    for name in guesses[0]:
        found = [each[name] for each in guesses if name in each]
        if len(found) == len(levels) and len({each.widths for each in found}) == 1:
            whole.append(Tables.joined(found))
    return sorted(whole, key=_likelihood, reverse=True)


def _likelihood(tables: Tables) -> tuple[int, int]:
    """Any map that is left over could be keypoints, so only a face's count in full."""
    *heads, keypoints = tables.widths
    return sum(heads) + keypoints * (keypoints == 2 * FACE_KEYPOINTS), keypoints


def _levels(maps: Numbering) -> list[list[str]]:
    """The maps of each grid, finest first. A map with no fellows, such as a mask, is left out."""
    grids: dict[tuple[int, ...], list[str]] = {}
    for name, shape in zip(maps.names, maps.shapes, strict=True):
        grids.setdefault(shape[2:], []).append(name)
    ((heads, _),) = Counter(map(len, grids.values())).most_common(1)
    by_level = maps.shapes[0][2:] == maps.shapes[min(1, len(maps.shapes) - 1)][2:]
    levels = []
    for _, names in sorted(grids.items(), reverse=True):
        count = 0 if len(names) % heads else len(names) // heads  # small inputs repeat a grid
        for index in range(count):
            levels.append(names[index * heads :][:heads] if by_level else names[index::count])
    # A converter may compute the heads in another order at each level.
    return [sorted(level, key=lambda name: maps.shapes[maps.names.index(name)]) for level in levels]


def _guesses(level: list[np.ndarray], keypoints: int | None) -> Iterator[tuple[object, Tables]]:
    """Each under a name that is the same at every level."""
    if len(level) == 1:
        for anchors in (3, 1, 2, 4):
            if not len(level[0]) % anchors and len(level[0]) >= 6 * anchors:
                boxes, objectness, scores = np.split(_rows(level[0], anchors), [4, 5], axis=1)
                yield anchors, Tables(boxes, scores, objectness, boxes[:, :0])
        for bins in BINS:
            if len(level[0]) > 4 * bins:
                scores, boxes = np.split(_rows(level[0], 1), [-4 * bins], axis=1)
                yield f"{bins} bins", Tables(boxes, scores, boxes[:, :0], boxes[:, :0])
    for first, second in permutations(range(len(level)), 2):
        sides = len(level[first]) // 4
        rest = [each for index, each in enumerate(level) if index not in (first, second)]
        ways = {"by anchor": sides, "by column": sides} | ({"bins": 1} if sides in BINS else {})
        for way, anchors in reversed(ways.items()) if sides in BINS else ways.items():
            if len(level[first]) % 4 or len(level[second]) % anchors:
                continue
            boxes, scores, *others = (
                _rows(each, anchors, way == "by column")
                for each in (level[first], level[second], *rest)
                if not len(each) % anchors
            )
            objectness = next((each for each in others if each.shape[1] == 1), boxes[:, :0])
            points = [each for each in others if _could_be_keypoints(each.shape[1], keypoints)]
            points.sort(key=lambda each: each.shape[1] != 2 * FACE_KEYPOINTS)
            yield (
                (first, second, way),
                Tables(boxes, scores, objectness, (*points, boxes[:, :0])[0]),
            )


def _could_be_keypoints(width: int, count: int | None) -> bool:
    """Each has an x and a y, and perhaps a visibility."""
    return width > 1 if count is None else width in (2 * count, 3 * count)


def _rows(numbers: np.ndarray, anchors: int, by_column: bool = False) -> np.ndarray:
    """A map's channels run by anchor and then column, or the other way about."""
    cells = numbers.reshape(len(numbers), -1).T
    if by_column:
        by_anchor = cells.reshape(len(cells), -1, anchors).transpose(0, 2, 1)
        return by_anchor.reshape(len(cells) * anchors, -1)
    return cells.reshape(len(cells) * anchors, -1)
