"""A run that ends in one output file, and that the same command goes on with if it is stopped."""

import json
import os
from collections.abc import Callable, Iterable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

from ssdserve.errors import DetectError, SetupError
from ssdserve.info import ModelInfo
from ssdserve.results import Result
from ssdserve.scripts.archive.detecting import Request
from ssdserve.scripts.archive.id_set import IdSet
from ssdserve.scripts.archive.journal import Journal
from ssdserve.scripts.archive.run import Run
from ssdserve.scripts.data.names import is_url, without_password
from ssdserve.scripts.output.batch import Batch
from ssdserve.scripts.output.terminal import note
from ssdserve.system.whole_file import put_in_place

Writer = Callable[[Path, Iterable[Batch], ModelInfo], None]

FORMATS = {
    ".parquet": "parquet",
    ".jsonl": "json_lines",
    ".csv": "spreadsheet",
    ".json": "coco_file",
}
_JOURNAL_FORMAT = 1
_OUTAGE = 64  # this many photos in a row that must be tried again end the run
_AGAIN = "The same command goes on from here."


class Job:
    def __init__(self, output: Path, force: bool, record_all: bool) -> None:
        """With `record_all`, a failure that might pass is recorded like any other."""
        self._output = output
        self._force = force
        self._record_all = record_all
        module = f"ssdserve.scripts.output.{FORMATS[output.suffix.lower()]}"
        self._write: Writer = import_module(module).write
        self._refuse_if_finished()
        self._put_off = self._in_a_row = 0
        self._last_put_off = -1  # its place among this run's photos
        self._cause = ""

    def complete(self, run: Run, request: Request) -> None:
        """Afterwards, the run's counts include those of the runs before it."""
        model, target = request.model_info(), self._output.resolve()
        folder = target.with_name(f"{target.name}.partial")
        with Journal(folder) as journal:
            earlier = self._begin(journal, run, _description(run, request, model))
            try:
                self._detect(journal, run, request, model, earlier)
                self._refuse_if_finished()
                try:
                    self._write(folder / "output", journal, model)
                    put_in_place(folder / "output", target)
                finally:
                    (folder / "output").unlink(missing_ok=True)
            except OSError as error:
                cause = f"cannot write {self._output}: {error.strerror or error}"
                raise SetupError(f"{cause}\n{_AGAIN}") from error
            except (DetectError, SetupError) as error:
                raise SetupError(f"{error}\n{_AGAIN}" if run.photos else str(error)) from error
            journal.discard()

    def _refuse_if_finished(self) -> None:
        if self._output.exists() and not self._force:
            raise SetupError(f"{self._output} exists already; --force replaces it")

    def _begin(self, journal: Journal, run: Run, job: dict[str, Any]) -> IdSet:
        """The photos and archives that are done."""
        done = IdSet()
        if journal.job == job:
            for batch, archives in journal.resume():
                for id in (*batch.ids, *archives):
                    done.add(id)
                run.photos += len(batch.ids)
                run.failures += len(batch.errors)
            note(f"going on after {run.photos:,} photos")
        elif journal.job is None or self._force:
            journal.start(job)
        else:
            name = next(name for name in job if job[name] != journal.job.get(name))
            was, now = (json.dumps(each.get(name))[:300] for each in (journal.job, job))
            raise SetupError(
                f"the unfinished {self._output} differs in its {name}: {was} then, {now} now. "
                "Repeat that command to go on, or start again with --force."
            )
        return done

    def _detect(
        self, journal: Journal, run: Run, request: Request, model: ModelInfo, earlier: IdSet
    ) -> None:
        seen, resumed = IdSet(), run.photos > 0

        def is_wanted(id: str) -> bool:
            if resumed and id in earlier:
                return False
            if not (new := seen.add(id)):
                run.listing.left_out.add("repeats of an id", id)
            return new

        reader, place = run.reader(request, is_wanted), 0
        for photos, results in run.groups(request, reader, retry=True):
            if {each.model_version for each in results if not each.error} - {model.version}:
                raise SetupError(f"{model.name} is no longer version {model.version} on the server")
            ids, kept = self._to_record([id for id, _ in photos], results, place)
            place += len(results)
            archives = []
            while reader.ended and reader.ended[0].end <= place:
                if self._last_put_off < (archive := reader.ended.popleft()).start:
                    archives.append(archive.id)
            if kept:
                journal.add(Batch.of(ids, kept, model.name, model.version), archives)
            if self._in_a_row >= _OUTAGE:
                break
        if self._put_off:
            raise SetupError(
                f"{self._put_off:,} photos failed for a reason that may pass, such as {self._cause}"
                "\nIf it lasts, add --record-all-failures."
            )

    def _to_record(
        self, ids: list[str], results: list[Result], place: int
    ) -> tuple[list[str], list[Result]]:
        if not any(map(attrgetter("error"), results)):
            self._in_a_row = 0
            return ids, results
        kept = [n for n, each in enumerate(results) if self._keeps(ids[n], each, place + n)]
        return [ids[n] for n in kept], [results[n] for n in kept]

    def _keeps(self, id: str, result: Result, place: int) -> bool:
        if result.error is None or not result.error.retryable or self._record_all:
            self._in_a_row = 0
            return True
        self._put_off += 1
        self._in_a_row += 1
        self._last_put_off, self._cause = place, f"{id}: {result.error.message}"
        return False


def _description(run: Run, request: Request, model: ModelInfo) -> dict[str, Any]:
    """What the results and pictures depend on, as it reads back from JSON."""
    local = [name for name in run.sources if not is_url(name)]
    job = {
        "journal format": _JOURNAL_FORMAT,
        "model": model.name,
        "model version": model.version,
        "options": request.options,
        "sources": sorted(set(map(without_password, run.sources))),
        "working folder": None if all(map(os.path.isabs, local)) else str(Path.cwd()),
        "folders for pictures": {kind: str(path.resolve()) for kind, path in run.folders.items()},
    }
    return dict(json.loads(json.dumps(job)))
