"""Flag types that refuse a bad value before the test, not after it."""

import math
import os
from pathlib import Path
from typing import Any

import click

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Positive(click.FloatRange):
    def __init__(self, or_zero: bool = False) -> None:
        super().__init__(min=0, min_open=not or_zero)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number", param, ctx)
        return number


class ListOf(click.ParamType):
    name = "n[,n...]"

    def __init__(self, item: click.ParamType) -> None:
        self._item = item

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return tuple(self._item.convert(item, param, ctx) for item in value.split(","))


class Output(click.Path):
    def __init__(self, plot: bool = False, suffixes: tuple[str, ...] = ()) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = _PLOT_SUFFIXES if plot else suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "://" in str(value):
            self.fail("it must be a file on this machine, not a URL", param, ctx)
        path = Path(os.fsdecode(super().convert(value, param, ctx)))
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            self.fail(f"cannot write in the folder {str(path.parent)!r}", param, ctx)
        if self._suffixes and path.suffix.lower() not in self._suffixes:
            self.fail(f"the name must end in one of {', '.join(self._suffixes)}", param, ctx)
        return path
