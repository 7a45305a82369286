"""What the harness's processes record, and what it comes to."""

import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ssdserve.scripts.loadtest.checks import WRONG_KINDS
from ssdserve.scripts.loadtest.plan import Load
from ssdserve.server.telemetry.recorder import STAGES

NOT_SENT = "not_sent"  # an arrival that found too many requests already in flight

_BUSY_LIMIT = 0.8  # of an event loop's time; past it, replies wait for the harness
_LATE_MS, _LATE_SHARE = 2.0, 0.2  # of p99


class Progress(NamedTuple):
    seconds: float  # since the step began, warm-up included
    images: int
    errors: int


@dataclass
class Samples:
    """One process's record of one step, without the warm-up. Times are in seconds."""

    images: int = 0  # answered rightly within the step
    latencies: array = field(default_factory=lambda: array("d"))  # infinite for a failure
    lateness: array = field(default_factory=lambda: array("d"))  # of each send, in an open loop
    stages: array = field(default_factory=lambda: array("f"))  # ms; STAGES of each good reply
    errors: Counter[str] = field(default_factory=Counter)  # images, by kind
    cpu_seconds: float = 0.0
    loop_seconds: float = 0.0


class Latency(NamedTuple):
    """In milliseconds. A failed request counts as infinitely slow."""

    p50: float
    p90: float
    p99: float
    p99_9: float


@dataclass(frozen=True)
class Measurement:
    load: Load
    requests: int
    images_per_second: float
    latency: Latency
    errors: Counter[str]
    stages: tuple[float, ...]  # the server's mean milliseconds in each of STAGES
    harness_cpu_us: float  # an image
    harness_busy: float  # share of the time that the busiest event loop was working
    harness_late_ms: float  # p99 of the time from scheduled to actual send

    @staticmethod
    def of(load: Load, parts: Sequence[Samples]) -> "Measurement":
        latencies = sorted(value for part in parts for value in part.latencies)
        lateness = sorted(value for part in parts for value in part.lateness)
        images = sum(part.images for part in parts)
        stages = sum((part.stages for part in parts), array("f"))
        replies = len(stages) // len(STAGES) or math.nan
        return Measurement(
            load=load,
            requests=len(latencies),
            images_per_second=images / load.seconds,
            latency=Latency(*(_percentile_ms(latencies, n) for n in (500, 900, 990, 999))),
            errors=sum((part.errors for part in parts), Counter()),
            stages=tuple(sum(stages[i :: len(STAGES)]) / replies for i in range(len(STAGES))),
            harness_cpu_us=1e6 * sum(part.cpu_seconds for part in parts) / (images or math.nan),
            harness_busy=max(part.loop_seconds for part in parts) / load.seconds,
            harness_late_ms=_percentile_ms(lateness, 990) if lateness else 0.0,
        )

    @property
    def wrong_images(self) -> int:
        return sum(self.errors[kind] for kind in WRONG_KINDS)

    def meets(self, p99_ms: float) -> bool:
        return self.latency.p99 <= p99_ms and not self.wrong_images

    @property
    def harness_limit(self) -> str | None:
        """Why these figures may be the harness's and not the server's."""
        if self.harness_busy > _BUSY_LIMIT:
            return f"a harness process was busy {self.harness_busy:.0%} of the time"
        if self.errors[NOT_SENT]:
            return f"{self.errors[NOT_SENT]:,} images were not sent, with too many in flight"
        if self.harness_late_ms > max(_LATE_MS, _LATE_SHARE * self.latency.p99):
            return f"the harness sent 1% of its requests over {self.harness_late_ms:.1f} ms late"
        return None


def _percentile_ms(ordered: Sequence[float], thousandths: int) -> float:
    """By nearest rank, which never averages a failure with a success."""
    return 1000 * ordered[-(-len(ordered) * thousandths // 1000) - 1] if ordered else math.inf
