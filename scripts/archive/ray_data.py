"""A callable for Ray Data's `map_batches`, which gives the table of `detect --out X.parquet`."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.gpu.device import UseGpu
from ssdserve.options import Options
from ssdserve.scripts.archive.detecting import Request
from ssdserve.scripts.archive.reading import Photo, Reader
from ssdserve.scripts.data.photos import LeftOut
from ssdserve.scripts.output.batch import Batch
from ssdserve.scripts.output.parquet import SCHEMA, pa, record_batch
from ssdserve.scripts.output.terminal import note
from ssdserve.server.detector import Detector


class DetectBatch:
    """Holds one Detector. A batch has a column `path`, and perhaps the files in a column `bytes`.
    Without that, each path is read as `detect` would: a photo or an archive, on disk or at a URL.
    """

    def __init__(self, model: str | None = None, use_gpu: UseGpu = "yes", **options: Any) -> None:
        given = Options.of(options).given()
        self._request = Request(Detector(model, use_gpu=use_gpu), None, given)
        self._model = self._request.model_info()

    def __call__(self, batch: Any) -> pa.Table:
        """`batch` is in any of Ray's formats. A failure that may pass is raised, never recorded."""
        names = batch.column_names if isinstance(batch, pa.Table) else list(batch)
        columns = {
            name: batch[name].to_pylist() if isinstance(batch, pa.Table) else list(batch[name])
            for name in ("path", "bytes")
            if name in names or name == "path"
        }
        paths, model, parts = list(map(str, columns["path"])), self._model, []
        photos = zip(paths, columns["bytes"], strict=True) if "bytes" in columns else None
        for group, results in self._request.groups(photos or self._read(paths)):
            self._request.try_again(group, results)
            ids = [id for id, _ in group]
            for id, result in zip(ids, results, strict=True):
                if result.error and result.error.retryable:
                    raise DetectError(result.error.code, f"{id}: {result.error.message}")
            parts.append(record_batch(Batch.of(ids, results, model.name, model.version)))
        return pa.Table.from_batches(parts, SCHEMA)

    def _read(self, paths: list[str]) -> Iterator[Photo]:
        limits = self._request.detector.list_models().limits
        with closing(Reader(left_out := LeftOut(), limits.max_image_bytes)) as reader:
            yield from reader.photos(paths)
        if summary := str(left_out):
            note(summary)
