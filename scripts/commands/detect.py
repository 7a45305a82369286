"""`ssdserve detect`"""

import sys
from pathlib import Path
from typing import Any

import click

from ssdserve.scripts.data.photos import find_photos
from ssdserve.scripts.flags.options import option_flags
from ssdserve.scripts.flags.server import Target, target_flags
from ssdserve.scripts.output.results import report
from ssdserve.scripts.output.terminal import note, show_notices


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="PHOTOS_OR_FOLDERS...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON Lines instead of a table.")
@click.option(
    "--draw",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="OUT",
    help="Save copies with the boxes drawn in this folder.",
)
@target_flags
@option_flags
def command(
    names: tuple[str, ...],
    as_json: bool,
    draw: Path | None,
    target: Target,
    options: dict[str, Any],
) -> None:
    """Find objects in photos.

    Folders are searched to any depth. A bad file is reported and the rest go on; the exit status
    is then 1.
    """
    show_notices()
    photos = find_photos(names, skip=draw)
    with target.connect() as client:
        failures = report(client, photos, target.model_name, options, draw, as_json)
    if failures:
        note(f"{failures:,} of {len(photos):,} photos failed")
        sys.exit(1)
