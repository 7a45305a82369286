"""`ssdserve detect`"""

import os
import sys
from pathlib import Path
from typing import Any

import click

from ssdserve.errors import SetupError
from ssdserve.scripts.archive.detecting import Query
from ssdserve.scripts.archive.job import FORMATS, ArchiveJob
from ssdserve.scripts.archive.run import Run
from ssdserve.scripts.flags.folder import Folder
from ssdserve.scripts.flags.options import option_flags
from ssdserve.scripts.flags.server import Target, target_flags
from ssdserve.scripts.flags.types import Output
from ssdserve.scripts.output.signed_pictures import Kind
from ssdserve.scripts.output.terminal import note, show_notices
from ssdserve.scripts.sources.names import STDIN, is_url


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCES...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines instead of a table.")
@click.option(
    "--out",
    type=Output(suffixes=tuple(FORMATS)),
    help="Write a .parquet, .jsonl, .csv or COCO .json file. The same command resumes.",
)
@click.option("--force", is_flag=True, help="Replace a finished --out, or another job's progress.")
@click.option(
    "--record-all-failures",
    "record_all",
    is_flag=True,
    help="Finish --out even if photos fail for a reason that may pass.",
)
@click.option("--draw", help="Save copies with the boxes drawn.", type=Folder())
@click.option("--crops", help="Save each detection.", type=Folder())
@click.option(
    "--redact", help="Search hard, and save copies with what is found blurred.", type=Folder()
)
@target_flags
@option_flags
def command(
    sources: tuple[str, ...],
    as_json: bool,
    out: Path | None,
    force: bool,
    record_all: bool,
    draw: Path | None,
    crops: Path | None,
    redact: Path | None,
    target: Target,
    options: dict[str, Any],
) -> None:
    """Find objects in photos.

    A source is a photo, a folder, a tar or zip archive, a URL (s3://, gs://, https://), or - for a
    list on standard input. A bad file is reported and the rest go on; the exit status is then 1.
    """
    show_notices()
    if out and as_json:
        raise click.UsageError("--json prints; for JSON Lines in a file, give --out NAME.jsonl")
    if not out and (force or record_all):
        raise click.UsageError("--force and --record-all-failures need --out")
    wanted: dict[Kind, Path | None] = {"drawn": draw, "cropped": crops, "redacted": redact}
    folders = {kind: folder for kind, folder in wanted.items() if folder}
    others = [folder.resolve() for folder in (draw, crops) if folder]
    if redact and any(other.is_relative_to(redact.resolve()) for other in others):
        raise click.UsageError("--redact needs a folder of its own: other pictures hide nothing")
    job = ArchiveJob(out, force, record_all) if out else None
    for source in sources if job else ():  # a disk that is not mounted must not finish the job
        if not (source == STDIN or is_url(source) or os.path.lexists(source)):
            raise SetupError(f"{source} does not exist")
    run = Run(sources, folders)
    with target.connect() as detector:
        query = Query(detector, target.model_name, options)
        if job:
            job.complete(run, query)
            note(f"wrote {run.photos:,} photos to {out}")
        else:
            run.print(query, as_json)
    if run.failures:
        note(f"{run.failures:,} of {run.photos:,} photos failed")
        sys.exit(1)
