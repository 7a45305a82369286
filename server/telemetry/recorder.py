"""What a process has counted since it last reported. The supervisor keeps the totals."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

# A metric's name in prometheus.py, then its label values. No label may come from a caller.
Series = tuple[str, ...]

STAGES = "intake", "queue", "decode", "network", "total"  # as in a reply's Timing
# Of an answered request: its images, those of them that failed, and the seconds of each stage.
Answer = tuple[float, ...]


@dataclass
class Readings:
    counts: defaultdict[Series, int] = field(default_factory=lambda: defaultdict(int))
    samples: defaultdict[Series, list[float]] = field(default_factory=lambda: defaultdict(list))
    gauges: dict[Series, float] = field(default_factory=dict)
    # Each model's answers in one flat array, which is cheap to pickle and to read with NumPy.
    answers: defaultdict[str, array] = field(
        default_factory=lambda: defaultdict(partial(array, "d"))
    )


class MetricsRecorder:
    def __init__(self) -> None:
        self._readings = Readings()

    def count(self, *series: str, by: int = 1) -> None:
        self._readings.counts[series] += by

    def observe(self, value: float, *series: str) -> None:
        self._readings.samples[series].append(value)

    def answered(self, model: str, answer: Answer) -> None:
        self._readings.answers[model].extend(answer)

    def set(self, value: float, *series: str) -> None:
        self._readings.gauges[series] = value

    def drain(self) -> Readings:
        readings, self._readings = self._readings, Readings()
        return readings


class NullRecorder(MetricsRecorder):
    """For a pipeline in process, where nobody collects: samples would pile up."""

    def observe(self, value: float, *series: str) -> None:
        pass

    def answered(self, model: str, answer: Answer) -> None:
        pass
