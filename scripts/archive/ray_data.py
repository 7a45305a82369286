"""A callable for Ray Data's `map_batches`, which gives the table of `detect --out X.parquet`."""

import time
from collections.abc import Iterator
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.gpu.device import UseGpu
from ssdserve.options import Options
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive.detecting import Query, each_done, without_passing_failures
from ssdserve.scripts.archive.reading import PhotoReader
from ssdserve.scripts.data.photos import LeftOut
from ssdserve.scripts.output.parquet import SCHEMA, pa, record_batch
from ssdserve.scripts.output.terminal import note
from ssdserve.scripts.sources.urls import public_name
from ssdserve.server.detector import Detector
from ssdserve.system.backoff import pauses

PATIENCE_SECONDS = 900.0
FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0


class DetectBatch:
    """Holds one Detector. A batch has a column `path`, and perhaps the files in a column `bytes`.
    Without that, each path is read as `detect` would: a photo or an archive, on disk or at a URL.
    """

    def __init__(self, model: str | None = None, use_gpu: UseGpu = "yes", **options: Any) -> None:
        given = Options.of(options).given()
        self._query = Query(Detector(model, use_gpu=use_gpu), None, given)

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is in any of Ray's formats.

        Ray ends the whole job if this raises, so a failure that may pass is tried again here.
        """
        model, parts, done = self._query.model(), [], set[str]()
        deadline = time.monotonic() + PATIENCE_SECONDS
        for pause in pauses(FIRST_PAUSE, _LONGEST_PAUSE):
            failures: list[DetectError] = []
            for results in self._results(batch, frozenset(done)):
                results, passing = without_passing_failures(results)
                results.models = [(model.name, model.version)] * len(results)
                parts.append(record_batch(results))
                done.update(results.ids)
                failures += passing
            if not failures:
                break
            if time.monotonic() + pause > deadline:
                raise failures[0]
            note(f"trying {len(failures):,} photos again, such as {failures[0].message}")
            time.sleep(pause)
        return pa.Table.from_batches(parts, SCHEMA)

    def _results(self, batch: Any, done: frozenset[str]) -> Iterator[ResultBatch]:
        query, paths = self._query, list(map(str, _column(batch, "path")))
        if "bytes" in (batch.column_names if isinstance(batch, pa.Table) else batch):
            results = query.results(list(map(public_name, paths)), _column(batch, "bytes"))
            yield results.take([index for index, id in enumerate(results.ids) if id not in done])
            return
        left_out, max_bytes = LeftOut(), query.server.limits.max_image_bytes
        reader = PhotoReader(left_out, max_bytes, query.group_photos, lambda id: id not in done)
        for _, results in each_done(
            reader.groups(paths),
            lambda each: query.results(each.ids, each.read()),
            query.groups_ahead,
            query.bytes_ahead,
        ):
            yield results
        if summary := str(left_out):
            note(summary)


def _column(batch: Any, name: str) -> list[Any]:
    return list(batch[name].to_pylist() if isinstance(batch, pa.Table) else batch[name])
