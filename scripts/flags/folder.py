"""The type of a flag that names a folder to write in."""

from pathlib import Path
from typing import Any

import click


class Folder(click.Path):
    def __init__(self) -> None:
        super().__init__(file_okay=False, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail("it must be a folder on this machine, not a URL", param, ctx)
        return super().convert(value, param, ctx)
