"""What a process has counted since it last reported. The supervisor keeps the totals."""

from collections import defaultdict
from dataclasses import dataclass, field

# A metric's name in metrics.py, then its label values. No label may come from a caller.
Series = tuple[str, ...]


@dataclass
class Readings:
    counts: defaultdict[Series, int] = field(default_factory=lambda: defaultdict(int))
    samples: defaultdict[Series, list[float]] = field(default_factory=lambda: defaultdict(list))
    gauges: dict[Series, float] = field(default_factory=dict)


class MetricsRecorder:
    def __init__(self) -> None:
        self._readings = Readings()

    def count(self, *series: str, by: int = 1) -> None:
        self._readings.counts[series] += by

    def observe(self, value: float, *series: str) -> None:
        self._readings.samples[series].append(value)

    def set(self, value: float, *series: str) -> None:
        self._readings.gauges[series] = value

    def drain(self) -> Readings:
        readings, self._readings = self._readings, Readings()
        return readings


class NullRecorder(MetricsRecorder):
    """For a pipeline in process, where nobody collects: samples would pile up."""

    def observe(self, value: float, *series: str) -> None:
        pass
