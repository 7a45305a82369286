"""The source in its own runtime, made to take a bundle's input and to answer in its terms."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ssdserve.errors import SetupError
from ssdserve.models.importers.heads.entry import NetworkEntry
from ssdserve.models.importers.heads.tail import Reading, Tail
from ssdserve.models.importers.source import Found, Heads, Reference, RunSource
from ssdserve.models.multibox.boxes import corners_of
from ssdserve.schema.model_spec import HeadSpec


def in_bundles_terms(
    reference: Reference,
    entry: NetworkEntry,
    tail: Tail,
    reading: Reading,
    head: HeadSpec,
    order: np.ndarray,
) -> Reference:
    """`order` is that of the bundle's rows among the file's."""
    size = entry.size
    fixed = {at: tail.constants[x] for at, x in enumerate(tail.outputs) if x in tail.constants}

    def restart(start: Callable[[], RunSource]) -> RunSource:
        run_file = start()

        def run(photo: np.ndarray, image: np.ndarray) -> Found | Heads:
            answer = run_file(photo[..., ::-1] if entry.swapped else photo, entry.file_input(image))
            if isinstance(answer, np.ndarray):
                return _listed(answer, head, size)
            if isinstance(answer, list):
                _check_fixed(fixed, answer)
                answer = reading.answer(answer, head)
            if isinstance(answer, Heads):
                return Heads(answer.boxes[order], answer.scores[order], answer.head)
            return answer

        return run

    in_floats, rounded = reference.start_in_floats, reading.rounded_anchors
    return replace(
        reference,
        start=partial(restart, reference.start),
        start_in_floats=partial(restart, in_floats) if in_floats else None,
        rounded_anchors=None if rounded is None else rounded[order],
        defaults=reading.defaults or reference.defaults,
    )


def _check_fixed(fixed: dict[int, np.ndarray], outputs: list[np.ndarray]) -> None:
    """Both sides are decoded with the bundle's anchors, so those must be the file's own."""
    for at, ours in fixed.items():
        theirs = outputs[at].ravel()
        if theirs.size != ours.size or not np.allclose(theirs, ours.ravel(), 1e-3, 1e-3):
            raise SetupError(
                f"its output {at} was read as a fixed table, such as its anchors, but the file's "
                "own runtime gives other values there"
            )


def _listed(rows: np.ndarray, head: HeadSpec, size: tuple[int, int]) -> Found:
    """A row is corners, a score, a class and any keypoints, each perhaps with a visibility."""
    rows, keypoints = rows[rows[:, 4] > 0], head.keypoints

    def in_shares(points: np.ndarray) -> np.ndarray:
        return points / size if np.abs(points).max(initial=0) > 3 else points

    boxes = in_shares(rows[:, :4].reshape(-1, 2, 2)).reshape(-1, 4)
    if head.coding == "queries" and (boxes[:, 2:] < boxes[:, :2]).any(axis=1).mean() > 0.1:
        boxes = corners_of(boxes)  # Ultralytics' RT-DETR gives centres and sizes
    found = boxes, rows[:, 4], rows[:, 5].round().astype(int)
    if not keypoints:
        return Found(*found)
    each = (rows.shape[1] - 6) // keypoints
    return Found(*found, in_shares(rows[:, 6:].reshape(len(rows), keypoints, each)[..., :2]))
