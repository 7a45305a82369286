"""The Prometheus metrics of all processes, kept by the supervisor so that restarts lose nothing."""

from collections import Counter as Totals
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike
from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ssdserve.errors import ErrorCode
from ssdserve.server.telemetry.recorder import STAGES, Readings, Series

_SECONDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 128, 256)
_OUTCOMES = "ok", "cancelled", *ErrorCode
# The version is empty, and so absent in Prometheus, for a model that has no numbered versions.
_MODEL = "model", "version"

_COUNTERS = {
    "requests": ("Requests, by outcome: ok, cancelled or an error code", "code"),
    "model_requests": ("Requests that reached a model, by outcome", *_MODEL, "code"),
    "images": ("Images in answered requests", *_MODEL),
    "failed_images": ("Those of them that failed alone", *_MODEL),
    "image_errors": ("Images that failed alone", "code"),
    "decodes": ("Files decoded, by decoder: gpu, pillow, or cache for a hit", "decoder"),
    "flagged_images": ("JPEGs that a worker sent back to go through Pillow",),
    "dropped_images": ("Images dropped before any work, as expired or cancelled",),
    "restarts": ("Processes that died or hung", "process"),
    "reloads": ("Reloads, by outcome: ok or failed", "outcome"),
}
# These start at 0, since a rate cannot see a series' first value.
_KNOWN_LABELS = {
    "requests": _OUTCOMES,
    "image_errors": tuple(ErrorCode),
    "decodes": ("gpu", "pillow", "cache"),
    "restarts": ("frontend", "worker"),
    "reloads": ("ok", "failed"),
}
_HISTOGRAMS: dict[str, tuple[tuple[float, ...], str, list[str]]] = {
    "stage_seconds": (_SECONDS, "A request's time in each stage", ["stage"]),
    "model_seconds": (_SECONDS, "An answered request's whole time", [*_MODEL]),
    "batch_size": (_SIZES, "Network inputs a batch", []),
}
_GAUGES = {
    "queued_images": "Images accepted and not yet answered",
    "frontend_utilization": "The share of their time that front ends work, from 0 to 1",
    "cache_bytes": "Bytes in the decoder cache",
    "gpu_memory_bytes": "Memory in use on the workers' cards, by any process",
    "workers": "Workers that are serving",
    "load_failures": "Models, tokens or certificates that the last reload could not take",
}
_GPU: Series = ("gpu_memory_bytes",)
_UTILIZATION: Series = ("frontend_utilization",)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._counters = {
            name: Counter(name, text, labels, "ssdserve", registry=registry)
            for name, (text, *labels) in _COUNTERS.items()
        }
        self._histograms = {name: _Histogram(name, *rest) for name, rest in _HISTOGRAMS.items()}
        for histogram in self._histograms.values():
            registry.register(histogram)
        self._gauges = {
            name: Gauge(name, text, namespace="ssdserve", registry=registry)
            for name, text in _GAUGES.items()
        }
        text, labels = "1 for each model that is served", ["model", "version", "engine"]
        self._info = Gauge("model_info", text, labels, "ssdserve", registry=registry)
        self._served: set[Series] = set()
        self._versions: dict[str, Series] = {}  # `det@2` as its two labels
        self._levels: dict[object, dict[Series, float]] = {}  # each process's gauges
        self._cards: dict[object, int | None] = {}
        for name, values in _KNOWN_LABELS.items():
            for value in values:
                self.count(name, value, by=0)

    def count(self, name: str, *labels: str, by: int = 1) -> None:
        counter = self._counters[name]
        if _COUNTERS[name][1:3] == _MODEL:
            labels = *self._model_labels(labels[0]), *labels[1:]
        (counter.labels(*labels) if labels else counter).inc(by)

    def set_models(self, models: Iterable[Series], numbered: Iterable[Series] = ()) -> None:
        """Each one's name, version and engine; and the name and version of those with a number."""
        self._versions |= {f"{name}@{version}": (name, version) for name, version in numbered}
        before, self._served = self._served, set(models)
        for name, version, engine in self._served - before:
            self._info.labels(name, version, engine).set(1)
            reference = f"{name}@{version}" if f"{name}@{version}" in self._versions else name
            self._add_answers(reference, [])
            for code in _OUTCOMES:
                self.count("model_requests", reference, code, by=0)
        for labels in before - self._served:
            self._info.remove(*labels)

    def place(self, process: object, card: int | None) -> None:
        self._cards[process] = card

    def add(self, process: object, readings: Readings) -> None:
        for series, amount in readings.counts.items():
            self.count(*series, by=amount)
        for (name, *labels), samples in readings.samples.items():
            self._histograms[name].observe(samples, *labels)
        for model, answers in readings.answers.items():
            self._add_answers(model, answers)
        self.set_levels(process, readings.gauges)

    def set_levels(self, process: object, levels: dict[Series, float]) -> None:
        self._levels[process] = levels
        self._add_up()

    def forget(self, process: object) -> None:
        self._levels.pop(process, None)
        self._cards.pop(process, None)
        self._add_up()

    def _add_answers(self, model: str, answers: ArrayLike) -> None:
        images, failed, *stages = np.asarray(answers).reshape(-1, 2 + len(STAGES)).T
        self.count("requests", "ok", by=len(images))
        self.count("model_requests", model, "ok", by=len(images))
        self.count("images", model, by=int(images.sum()))
        self.count("failed_images", model, by=int(failed.sum()))
        self._histograms["model_seconds"].observe(stages[-1], *self._model_labels(model))
        for stage, seconds in zip(STAGES, stages, strict=True):
            self._histograms["stage_seconds"].observe(seconds, stage)

    def _model_labels(self, reference: str) -> Series:
        return self._versions.get(reference, (reference, ""))

    def _add_up(self) -> None:
        """A gauge is the sum over processes. But a card that workers share counts once, and
        utilization is a mean."""
        totals: Totals[Series] = Totals()
        for each in self._levels.values():
            totals.update(each)
        values: dict[Series, float] = dict(totals)
        by_card = {self._cards.get(p): v[_GPU] for p, v in self._levels.items() if _GPU in v}
        values[_GPU] = sum(by_card.values())
        frontends = sum(_UTILIZATION in each for each in self._levels.values())
        values[_UTILIZATION] = totals[_UTILIZATION] / max(frontends, 1)
        for name, gauge in self._gauges.items():
            gauge.set(values.get((name,), 0))


class _Histogram(Collector):
    """Takes whole arrays of samples. One by one, a busy GPU's would take up a whole core."""

    def __init__(self, name: str, bounds: Sequence[float], text: str, labels: list[str]) -> None:
        self._name, self._text, self._labels = f"ssdserve_{name}", text, labels
        self._bounds = np.array([*bounds, np.inf])
        self._series: dict[Series, tuple[np.ndarray, float]] = {}  # counts up to each bound; sum
        if not labels:
            self.observe([])

    def observe(self, samples: ArrayLike, *labels: str) -> None:
        ordered = np.sort(samples)
        counts, total = self._series.get(labels, (0, 0))
        more = np.searchsorted(ordered, self._bounds, "right")
        self._series[labels] = counts + more, total + float(ordered.sum())

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for labels, (counts, total) in self._series.copy().items():  # on the endpoint's thread
            buckets = zip(map(floatToGoString, self._bounds), counts.tolist(), strict=True)
            family.add_metric(labels, list(buckets), total)
        yield family
