"""What a run saw, by source, zone and label."""

from collections import Counter
from collections.abc import Sequence

from ssdserve.scripts.output.terminal import plain
from ssdserve.video.cameras import Camera
from ssdserve.video.frames import Frame
from ssdserve.video.tracking import patience

_ANYWHERE = ""  # no zone has this name


class Counts:
    """With tracking an object counts once in each zone that it enters; without, every box does."""

    def __init__(self, cameras: Sequence[Camera], track: bool) -> None:
        self._track = track
        self._sources = {camera.name: _Source(patience(camera.fps)) for camera in cameras}

    @property
    def failures(self) -> int:
        return sum(source.failures for source in self._sources.values())

    def add(self, frame: Frame) -> None:
        source = self._sources[frame.source]
        if frame.error is not None:
            source.failures += 1
            return
        source.frames += 1
        counted = source.counted = {
            key: seen
            for key, seen in source.counted.items()
            if frame.time - seen[0] <= source.patience
        }
        for found, track_id in zip(frame.detections, frame.track_ids, strict=True):
            zones = {_ANYWHERE, *found.zones}
            if track_id is not None:
                before = counted[track_id][1] if track_id in counted else set()
                counted[track_id] = frame.time, before | zones
                zones -= before
            elif self._track:
                continue
            for zone in zones:
                source.totals[zone, found.label] += 1

    def table(self) -> str:
        rows = []
        for name, source in self._sources.items():
            failed = f", {source.failures:,} failed" if source.failures else ""
            rows.append(f"{name}: {source.frames:,} frames{failed}")
            if source.totals:
                rows.append(
                    f"  {'zone':<16} {'label':<16} {'objects' if self._track else 'boxes':>9}"
                )
            for (zone, label), total in sorted(source.totals.items()):
                rows.append(f"  {zone or '(anywhere)':<16} {label:<16} {total:9,}")
        return "\n".join(map(plain, rows))


class _Source:
    def __init__(self, patience: float) -> None:
        self.patience = patience
        self.frames = self.failures = 0
        self.totals: Counter[tuple[str, str]] = Counter()
        # Of each id that may yet return: when it was last seen, and where it has been counted.
        self.counted: dict[int, tuple[float, set[str]]] = {}
