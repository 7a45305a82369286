"""A run that ends in one output file, and that the same command goes on with if it is stopped."""

import json
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

from ssdserve.errors import DetectError, SetupError
from ssdserve.info import ModelInfo
from ssdserve.results import ResultBatch
from ssdserve.scripts.archive.detecting import Query, without_passing_failures
from ssdserve.scripts.archive.id_set import IdSet
from ssdserve.scripts.archive.journal import FORMAT, Journal
from ssdserve.scripts.archive.reading import ReadArchive
from ssdserve.scripts.archive.run import Run
from ssdserve.scripts.output.terminal import note
from ssdserve.scripts.sources.names import is_url
from ssdserve.scripts.sources.urls import public_name
from ssdserve.system.whole_file import put_in_place

# Each module has `write(path, batches, model=..., sources=...)`.
FORMATS = {
    ".parquet": "parquet",
    ".jsonl": "json_lines",
    ".csv": "spreadsheet",
    ".json": "coco_file",
}
_OUTAGE = 64  # this many photos in a row that must be tried again end the run
_AGAIN = "The same command goes on from here."


class ArchiveJob:
    def __init__(self, output: Path, force: bool, record_all: bool) -> None:
        """With `record_all`, a failure that might pass is recorded like any other."""
        self._output = output
        self._force = force
        self._record_all = record_all
        module = f"ssdserve.scripts.output.{FORMATS[output.suffix.lower()]}"
        self._write = import_module(module).write
        self._refuse_if_finished()
        self._recorded, self._seen = IdSet(), IdSet()  # by earlier runs, and by this one
        self._finished: dict[str, ReadArchive] = {}

    def complete(self, run: Run, query: Query) -> None:
        """Afterwards, the run's counts include those of the runs before it."""
        model, target = query.model(), self._output.resolve()
        query.model_name = model.reference  # so that a newer version on the server is not used
        folder = target.with_name(f"{target.name}.partial")
        with Journal(folder) as journal:
            try:
                self._begin(journal, _description(run, query))
                with closing(self._new(journal, run, query)) as new:
                    batches = filter(len, chain(self._earlier(journal, run, model), new))
                    self._write(folder / "output", batches, model=model, sources=run.sources)
                self._refuse_if_finished()
                put_in_place(folder / "output", target)
            except OSError as error:
                cause = f"cannot write {self._output}: {error.strerror or error}"
                raise SetupError(f"{cause}\n{_AGAIN}") from error
            except (DetectError, SetupError) as error:
                raise SetupError(f"{error}\n{_AGAIN}" if run.photos else str(error)) from error
            finally:
                (folder / "output").unlink(missing_ok=True)
            journal.discard()

    def _refuse_if_finished(self) -> None:
        if self._output.exists() and not self._force:
            raise SetupError(f"{self._output} exists already; --force replaces it")

    def _begin(self, journal: Journal, job: dict[str, Any]) -> None:
        if journal.job == job:
            return
        if journal.job and not self._force:
            name = next(name for name in job if job[name] != journal.job.get(name))
            was, now = (json.dumps(each.get(name))[:300] for each in (journal.job, job))
            raise SetupError(
                f"the unfinished {self._output} differs in its {name}: {was} then, {now} now. "
                "Repeat that command to go on, or start again with --force."
            )
        journal.start(job)

    def _earlier(self, journal: Journal, run: Run, model: ModelInfo) -> Iterator[ResultBatch]:
        for batch, archive in journal.resume((model.name, model.version)):
            for id in batch.ids:
                self._recorded.add(id)
            if archive:
                self._finished[archive.id] = archive
            run.photos += len(batch)
            run.failures += len(batch.errors)
            yield batch
        if run.photos:
            note(f"going on after {run.photos:,} photos")

    def _new(self, journal: Journal, run: Run, query: Query) -> Generator[ResultBatch, None, None]:
        """Each batch is in the journal before it is given."""
        model, resumed = query.model(), run.photos > 0

        def is_wanted(id: str) -> bool:
            if not (new := self._seen.add(id)):
                run.listing.left_out.add("repeats of an id", id)
            return new and not (resumed and id in self._recorded)

        put_off, in_a_row, cause, archive_is_whole = 0, 0, "", True
        for group, batch in run.results(query, True, is_wanted, self._finished):
            # A version's folder can be overwritten, and results give only its number.
            if {version for _, version in batch.models} - {model.version, ""} or (
                model.numbered and _digest_now(query) != model.digest
            ):
                raise SetupError(f"{model.name} is no longer version {model.version} on the server")
            batch.models = [(model.name, model.version)] * len(batch)
            batch, passing = (batch, []) if self._record_all else without_passing_failures(batch)
            if passing:
                put_off, cause, archive_is_whole = put_off + len(passing), passing[0].message, False
            in_a_row = 0 if len(batch) else in_a_row + len(passing)
            archive = group.ends if archive_is_whole and run.photos else None
            archive_is_whole |= group.ends is not None
            if len(batch) or archive:
                journal.add(batch, archive)
            yield batch
            if in_a_row >= _OUTAGE:
                break
        if put_off:
            raise SetupError(
                f"{put_off:,} photos failed for a reason that may pass, such as {cause}"
                "\nIf it lasts, add --record-all-failures."
            )


def _digest_now(query: Query) -> str:
    return query.detector.list_models().model(query.model_name).digest


def _description(run: Run, query: Query) -> dict[str, Any]:
    """What the results and pictures depend on, as it reads back from JSON."""
    local = [name for name in run.sources if not is_url(name)]
    job = {
        "journal format": FORMAT,
        "model": query.model().name,
        "model version": query.model().digest or query.model().version,
        "options": query.options,
        "sources": sorted(set(map(public_name, run.sources))),
        "working folder": None if all(map(os.path.isabs, local)) else str(Path.cwd()),
        "folders for pictures": {kind: str(path.resolve()) for kind, path in run.folders.items()},
    }
    return dict(json.loads(json.dumps(job)))
