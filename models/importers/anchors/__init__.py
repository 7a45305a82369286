"""Anchors from a user's file: a table of them, or a prior-box specification."""

import csv
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ssdserve.errors import SetupError
from ssdserve.models.importers.anchors.table import EXPECTED, parse_table, read_heading
from ssdserve.schema.model_spec import Positive, Side, Spec

SWAP_AXES = [1, 0, 3, 2]
_MOST_ANCHORS = 2**21
_MOST_OFF_CENTRE = 0.1  # of the input, beyond the width of a cell


class AnchorLayer(Spec, frozen=True):
    """One feature map. Lengths are in input pixels; either of grid and step implies the other."""

    min_sizes: Annotated[tuple[Positive, ...], Meta(min_length=1)]
    max_sizes: tuple[Positive, ...] = ()
    aspect_ratios: tuple[Positive, ...] = ()
    # Columns, rows. No union with a bare number: msgspec 0.23 crashes on one with constraints.
    grid: tuple[Side, Side] | None = None
    step: Annotated[float, Meta(ge=1)] | None = None

    def __post_init__(self) -> None:
        if not (self.grid or self.step):
            raise ValueError("a layer needs `grid` or `step`")
        if self.max_sizes and len(self.max_sizes) != len(self.min_sizes):
            raise ValueError("`max_sizes` needs one entry for each of `min_sizes`")

    @property
    def anchors_a_cell(self) -> int:
        return len(self.min_sizes) * (1 + bool(self.max_sizes) + 2 * len(self.aspect_ratios))


class PriorBoxes(Spec, frozen=True):
    layers: Annotated[tuple[AnchorLayer, ...], Meta(min_length=1)]
    offset: float = 0.5
    clip: bool = False  # centres and sizes, to 0 to 1


def read_anchors(
    path: Path, width: int, height: int, most: int = _MOST_ANCHORS
) -> tuple[np.ndarray, str]:
    """[anchors, 4] as cx, cy, w, h in 0 to 1, and in words how the file was read.

    A short specification can ask for any number of anchors, so more than `most` is refused.
    """
    try:
        data = path.read_bytes()
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            return _from_table(np.lib.format.open_memmap(path, mode="r"), None, width, height)
        text = data.decode("utf-8-sig")
        if text.lstrip().startswith("{"):
            priors = msgspec.json.decode(text, type=PriorBoxes)
            return _generate(priors, width, height, most), "a prior-box specification"
        rows, names = _from_json(text) if text.lstrip().startswith("[") else parse_table(text)
        return _from_table(rows, names, width, height)
    except UnicodeDecodeError as error:
        raise SetupError(f"the anchors {path} are neither UTF-8 text nor a .npy file") from error
    except (OSError, ValueError, TypeError, KeyError, csv.Error, msgspec.DecodeError) as error:
        raise SetupError(f"cannot read the anchors {path}: {error}") from error


def centre_form(corners: np.ndarray) -> np.ndarray:
    low, high = corners[:, :2], corners[:, 2:]
    return np.concatenate([(low + high) / 2, high - low], axis=1)


def has_y_first(anchors: np.ndarray) -> bool:
    """Anchors run along a row before they go down, so x is the coordinate that changes most."""
    moves = np.abs(np.diff(anchors[:, :2], axis=0)) > 1e-4
    return bool(moves[:, 1].sum() > moves[:, 0].sum())


def in_pixels(anchors: np.ndarray) -> bool:
    return bool(anchors[:, :2].max() > 2)


def check_spread(anchors: np.ndarray, origin: str) -> None:
    """A detector's anchors lie evenly over its input. Those of another size or unit do not."""
    centres = np.sort(anchors[:, :2], axis=0)
    low, high = centres[[0, -1]]
    cell = np.diff(centres, axis=0, prepend=centres[:1]).max(axis=0)
    if (np.abs(low + high - 1) > cell + _MOST_OFF_CENTRE).any() or (high - low > 1.5).any():
        raise SetupError(
            f"{origin} do not cover the model's input: their centres span {low[0]:.0%} to "
            f"{high[0]:.0%} of its width and {low[1]:.0%} to {high[1]:.0%} of its height. "
            "They may be for another input size."
        )


def _from_json(text: str) -> tuple[list, list[str] | None]:
    rows = json.loads(text)
    if rows and isinstance(rows[0], dict):
        rows = [list(rows[0]), *([row[key] for key in rows[0]] for row in rows)]
    if rows and isinstance(rows[0], list) and all(isinstance(cell, str) for cell in rows[0]):
        names, columns = read_heading(rows[0])
        return np.array(rows[1:], object).reshape(-1, len(rows[0]))[:, columns].tolist(), names
    return rows, None


def _from_table(
    rows: np.ndarray | list, names: list[str] | None, width: int, height: int
) -> tuple[np.ndarray, str]:
    table = np.array(rows, np.float64)
    if table.ndim < 2 or table.shape[-1] != 4 or not table.size or not np.isfinite(table).all():
        raise ValueError(EXPECTED)
    table = table.reshape(-1, 4)
    names = names or _guess_columns(table)
    column = dict(zip(names, table.T, strict=True))
    for centre, size, low, high in (("cx", "w", "x1", "x2"), ("cy", "h", "y1", "y2")):
        if size not in column:
            column[size] = column[high] - column[low]
        if centre not in column:
            column[centre] = column[low] + column[size] / 2
    table = np.column_stack([column[name] for name in ("cx", "cy", "w", "h")])
    if len(empty := np.flatnonzero((table[:, 2:] <= 0).any(axis=1))):
        raise ValueError(f"as {', '.join(names)}, anchor {empty[0] + 1} has no width or no height")
    if in_pixels(table):
        return table / [width, height, width, height], f"rows of {', '.join(names)} in pixels"
    return table, f"rows of {', '.join(names)} in 0 to 1"


def _guess_columns(table: np.ndarray) -> list[str]:
    names = ["cx", "cy", "w", "h"]
    # As sizes, the last two would exceed the centre for every anchor only if all were one size.
    if (table[:, 2:] > table[:, :2]).all() and np.ptp(table[:, 2:]) > 0:
        table, names = centre_form(table), ["x1", "y1", "x2", "y2"]
    return [names[at] for at in SWAP_AXES] if has_y_first(table) else names


def _generate(priors: PriorBoxes, width: int, height: int, most: int) -> np.ndarray:
    size, layers = np.array([width, height]), []
    grids = [np.array(each.grid or np.ceil(size / (each.step or 1)), int) for each in priors.layers]
    for grid in (each for each in grids if (each > size).any()):
        raise ValueError(f"the grid {grid.tolist()} is finer than the input's pixels")
    pairs = list(zip(priors.layers, grids, strict=True))
    if (count := sum(layer.anchors_a_cell * int(grid.prod()) for layer, grid in pairs)) > most:
        raise ValueError(f"it describes {count:,} anchors, far more than the model has")
    for layer, grid in pairs:
        cells = np.stack(np.meshgrid(*map(np.arange, grid)), axis=-1).reshape(-1, 1, 2)
        centres = (cells + priors.offset) * (layer.step or size / grid)
        parts = np.broadcast_arrays(centres, np.array(list(_shapes(layer))))
        layers.append(np.concatenate(parts, axis=-1).reshape(-1, 4))
    anchors = np.concatenate(layers) / np.tile(size, 2)
    return anchors.clip(0, 1) if priors.clip else anchors


def _shapes(layer: AnchorLayer) -> Iterator[tuple[float, float]]:
    for index, side in enumerate(layer.min_sizes):
        yield side, side
        if layer.max_sizes:
            larger = math.sqrt(side * layer.max_sizes[index])
            yield larger, larger
        for stretch in map(math.sqrt, layer.aspect_ratios):
            yield side * stretch, side / stretch
            yield side / stretch, side * stretch
