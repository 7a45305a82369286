"""Finds the layers that int8 harms most for the time that it saves them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ssdserve.models.bundle import Bundle
from ssdserve.models.engines.cpu import CpuRunner
from ssdserve.models.engines.sample import ScoredBoxes, differences

_PHOTOS = 8
_MOST_SPLITS = 18  # each takes two simulations
_SLIGHT_ERROR = 0.001
# Layers stay in fp16 if their error, over their share of the time that int8 saves, is this large
# and stands out from that of the rest. Where none stands out, the check must judge the whole.
_HARMFUL, _TIMES_THE_REST = 0.12, 3
_MOST_FORGONE = 0.25  # of that time


class ErrorMeter:
    """The mean squared change, from a float network, in the edges of boxes and the roots of scores.

    A box counts by its score. Roots let the many weak boxes steady the figure, which a few strong
    ones would otherwise decide by luck. It uses the photos with the most detections.
    """

    def __init__(self, bundle: Bundle, images: Sequence[np.ndarray]) -> None:
        runner = CpuRunner(bundle, threads=0)
        results = [(image, _outputs(bundle, runner, image)) for image in images]
        results.sort(key=lambda result: -np.square(result[1].scores).sum())
        self._results = results[:_PHOTOS]

    def __call__(self, bundle: Bundle) -> float:
        runner, error, signal = CpuRunner(bundle, threads=0), 0.0, 1e-9
        for image, expected in self._results:
            changes, moves = differences(bundle, _outputs(bundle, runner, image), expected)
            weights = np.square(expected.scores.max(axis=1))
            error += np.square(changes).sum() + weights @ np.square(moves.clip(0, 1))
            signal += weights.sum()
        return float(error / signal)


@dataclass(frozen=True)
class Stretch:
    """Consecutive groups of layers, and the error when only they are in int8."""

    groups: range
    error: float


def choose_groups(savings: Sequence[float], error_of: Callable[[range], float]) -> list[int]:
    """The groups to run in int8, given the time that each would save."""

    def share(stretches: Sequence[Stretch]) -> float:
        return sum(savings[index] for each in stretches for index in each.groups) / sum(savings)

    def harm(*stretches: Stretch) -> float:
        return sum(each.error for each in stretches) / share(stretches)

    kept = sorted(_bisect(range(len(savings)), error_of), key=harm)
    while share(rest := kept[:-1]) >= 1 - _MOST_FORGONE:
        if harm(kept[-1]) <= max(_HARMFUL, _TIMES_THE_REST * harm(*rest)):
            break
        kept = rest
    return sorted(index for each in kept for index in each.groups)


def _bisect(groups: range, error_of: Callable[[range], float]) -> list[Stretch]:
    """Squared errors roughly add, so halving the worst stretch again and again finds the worst
    groups in far fewer simulations than there are groups."""
    stretches = [Stretch(groups, error_of(groups))]
    for _ in range(_MOST_SPLITS if stretches[0].error > _SLIGHT_ERROR else 0):
        if not (divisible := [each for each in stretches if len(each.groups) > 1]):
            break
        stretches.remove(worst := max(divisible, key=lambda each: each.error))
        middle = len(worst.groups) // 2
        halves = worst.groups[:middle], worst.groups[middle:]
        stretches += [Stretch(half, error_of(half)) for half in halves]
    return stretches


def _outputs(bundle: Bundle, runner: CpuRunner, image: np.ndarray) -> ScoredBoxes:
    boxes, scores = runner.run(image[None])
    found = ScoredBoxes.of(bundle, boxes[0], scores[0])
    return found._replace(scores=np.sqrt(found.scores.clip(0)))
