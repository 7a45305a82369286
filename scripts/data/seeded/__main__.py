"""`python -m ssdserve.scripts.data.seeded`"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.data.seeded import NAMES, SOURCE, seeded_bundle


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True, type=click.Choice(NAMES))
def main(folder: Path, names: tuple[str, ...]) -> None:
    """Write a bundle of each of NAMES in FOLDER, with its source beside it as NAME.onnx."""
    for name in names:
        with TemporaryDirectory() as scratch:
            bundle = seeded_bundle(name, Path(scratch))
            save_bundle(bundle, folder / name, force=True)
            shutil.move(Path(scratch) / SOURCE, folder / f"{name}.onnx")
        click.echo(f"{folder / name}: {bundle.manifest.precision}")


main()
