"""Finds the feature maps that an output's rows come from."""

import numpy as np

from ssdserve.models.engines.fused.network import Level
from ssdserve.models.engines.fused.reading.views import Value, View, Views


def read_levels(views: Views, output: Value) -> list[Level]:
    """Cuts an output, [1, anchors, columns], where it passes to another feature map. Rows that
    follow no map are copied to a level of their own."""
    rows, levels = views.numbers(output)[0], []
    while len(rows):
        level = _first_level(views, rows) or Level(
            len(rows), 1, 1, views.pieces(View(rows.T[None, :, :, None]))
        )
        levels.append(level)
        rows = rows[level.height * level.width * level.cell_anchors :]
    return levels


def _first_level(views: Views, rows: np.ndarray) -> Level | None:
    tensor = views.owner(rows[0, 0])
    pixels = np.full(len(rows), -1)  # of each row, if it is in a tensor of that size
    for each, elements in views.locate(rows[:, 0]).items():
        if each.shape[1:] == tensor.shape[1:]:
            pixels[elements >= 0] = elements[elements >= 0] % each.pixels
    own, in_cell = (int(np.append(each, False).argmin()) for each in (pixels >= 0, pixels == 0))
    # A head that ends in depth-to-space has a finer grid than its tensor.
    finer = [scale for scale in (2, 3, 4) if own == scale * in_cell * tensor.pixels]
    for scale in [*(scale for scale in finer if in_cell % scale == 0), 1]:
        cell_anchors = in_cell // scale
        height, width = scale * tensor.height, scale * tensor.width
        if 0 < (count := height * width * cell_anchors) <= len(rows):
            cells = rows[:count].reshape(1, height, width, -1).transpose(0, 3, 1, 2)
            if pieces := views.pieces_in_place(View(cells)):
                return Level(height, width, cell_anchors, pieces)
    return None
