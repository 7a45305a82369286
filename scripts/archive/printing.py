"""Prints a run's results as they come."""

import sys
from itertools import groupby

from ssdserve.errors import SetupError
from ssdserve.scripts.archive.detecting import Request
from ssdserve.scripts.archive.run import Run
from ssdserve.scripts.output.batch import Batch
from ssdserve.scripts.output.json_lines import lines_of
from ssdserve.scripts.output.terminal import TABLE_HEADER, table_rows


def print_results(run: Run, request: Request, as_json: bool = False) -> None:
    if sys.stdout is None and not run.folders:
        raise SetupError("standard output is closed, so the results have nowhere to go")
    header = "" if as_json else f"{TABLE_HEADER}\n"
    # Rows that scroll up a terminal are progress enough, and would tear the bar.
    progress = not (sys.stdout and sys.stdout.isatty())
    for photos, results in run.groups(request, run.reader(request), progress):
        ids = [id for id, _ in photos]
        if as_json:
            parts, start = [], 0
            for model, same in groupby(results, lambda each: (each.model, each.model_version)):
                end = start + len(list(same))
                parts.append(lines_of(Batch.of(ids[start:end], results[start:end], *model)))
                start = end
        else:
            parts = [f"{rows}\n" for rows in map(table_rows, ids, results)]
        print(end=header + "".join(parts), flush=True)
        header = ""
