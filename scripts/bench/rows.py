"""What a benchmark suite is given, and what it reports."""

from dataclasses import dataclass
from pathlib import Path

from ssdserve.gpu.device import UseGpu
from ssdserve.scripts.loadtest.measurement import Measurement


@dataclass(frozen=True)
class Setup:
    model: Path  # a bundle
    standard: tuple[Path, ...]  # the standard workload's photos
    camera: tuple[Path, ...]  # the same as 1920×1080, 4:2:0, quality 85
    seconds: float  # how long to measure each end-to-end case
    networks: tuple[Path, ...] = ()  # every bundle that was named, for the network suite
    use_gpu: UseGpu = "yes"  # with "no", the end-to-end suites measure the CPU back end

    @property
    def on_gpu(self) -> bool:
        return self.use_gpu == "yes"

    @property
    def server_flags(self) -> tuple[str, ...]:
        return "--model", str(self.model), "--use-gpu", self.use_gpu


@dataclass(frozen=True)
class Row:
    """One figure of ours, beside the peer's from the same run."""

    case: str
    unit: str  # "images/s", "µs", "ms", "MiB", ...
    ours: float
    peer_name: str = ""
    peer: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """Ours over the peer's, so under 1 is better for a time."""
        return self.ours / self.peer if self.peer else None


@dataclass(frozen=True)
class LatencyCurve:
    """A sweep of load for the plot, and the peer's throughput to mark on it."""

    name: str
    steps: tuple[Measurement, ...]
    peer: float | None
