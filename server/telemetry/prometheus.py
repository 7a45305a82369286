"""The Prometheus metrics of all processes, kept by the supervisor so that restarts lose nothing."""

from collections import Counter as Totals

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, start_http_server

from ssdserve.errors import ErrorCode, SetupError
from ssdserve.server.system.ports import address_of
from ssdserve.server.telemetry.recorder import Readings, Series

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 128, 256)

_COUNTERS = {
    "requests": ("Requests, by outcome: ok, cancelled or an error code", "code"),
    "images": ("Images in answered requests", "model"),
    "image_errors": ("Images that failed alone", "code"),
    "decodes": ("Files decoded, by decoder: gpu, pillow, or cache for a hit", "decoder"),
    "flagged_images": ("JPEGs that a worker sent back to go through Pillow",),
    "dropped_images": ("Images dropped before any work, as expired or cancelled",),
    "restarts": ("Processes that died or hung", "process"),
    "reloads": ("Reloads, by outcome: ok or failed", "outcome"),
}
# These start at 0, since a rate cannot see a series' first value.
_KNOWN_LABELS = {
    "requests": ("ok", "cancelled", *ErrorCode),
    "image_errors": tuple(ErrorCode),
    "decodes": ("gpu", "pillow", "cache"),
    "restarts": ("frontend", "worker"),
    "reloads": ("ok", "failed"),
}
_HISTOGRAMS: dict[str, tuple[tuple[float, ...], str, list[str]]] = {
    "stage_seconds": (_SECONDS, "A request's time in each stage", ["stage"]),
    "batch_size": (_SIZES, "Network inputs a batch", []),
}
_GAUGES = {
    "queued_images": "Images accepted and not yet answered",
    "cache_bytes": "Bytes in the decoder cache",
    "gpu_memory_bytes": "Memory in use on the workers' cards, by any process",
    "workers": "Workers that are serving",
}
_GPU: Series = ("gpu_memory_bytes",)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(name, text, labels, "ssdserve", registry=registry)
            for name, (text, *labels) in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(name, text, labels, "ssdserve", registry=registry, buckets=buckets)
            for name, (buckets, text, labels) in _HISTOGRAMS.items()
        }
        self._gauges = {
            name: Gauge(name, text, namespace="ssdserve", registry=registry)
            for name, text in _GAUGES.items()
        }
        self._levels: dict[object, dict[Series, float]] = {}  # each process's gauges
        self._cards: dict[object, int | None] = {}
        for name, values in _KNOWN_LABELS.items():
            for value in values:
                self.count(name, value, by=0)

    def serve(self, host: str, port: int) -> int:
        try:
            server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            address = address_of(host, port)
            raise SetupError(f"cannot listen on {address}: {error.strerror}") from error
        return server.server_port

    def count(self, name: str, *labels: str, by: int = 1) -> None:
        counter = self._counters[name]
        (counter.labels(*labels) if labels else counter).inc(by)

    def place(self, process: object, card: int | None) -> None:
        self._cards[process] = card

    def add(self, process: object, readings: Readings) -> None:
        for series, amount in readings.counts.items():
            self.count(*series, by=amount)
        for (name, *labels), samples in readings.samples.items():
            histogram = self._histograms[name]
            histogram = histogram.labels(*labels) if labels else histogram
            for sample in samples:
                histogram.observe(sample)
        self.set_levels(process, readings.gauges)

    def set_levels(self, process: object, levels: dict[Series, float]) -> None:
        """A gauge is the sum over processes, but a card that workers share counts once."""
        self._levels[process] = levels
        self._add_up()

    def forget(self, process: object) -> None:
        self._levels.pop(process, None)
        self._cards.pop(process, None)
        self._add_up()

    def _add_up(self) -> None:
        totals: Totals[Series] = Totals()
        for each in self._levels.values():
            totals.update(each)
        by_card = {self._cards.get(p): v[_GPU] for p, v in self._levels.items() if _GPU in v}
        totals[_GPU] = int(sum(by_card.values()))
        for name, gauge in self._gauges.items():
            gauge.set(totals[name,])
