"""A request's options as command-line flags."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial, wraps
from typing import Any

import click

from ssdserve.errors import DetectError
from ssdserve.options import KINDS, SWITCH, OptionKind, Options


def option_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, which gets those given as one argument, `options`."""

    @wraps(function)
    def with_options(**arguments: Any) -> Any:
        given = {name: arguments.pop(name) for name in KINDS}
        return function(options=Options(**given).given(), **arguments)

    for option in reversed(fields(Options)):
        with_options = kind_flag(option.name, **option.metadata)(with_options)
    return with_options


def kind_flag(name: str, kind: OptionKind, help: str) -> Callable[[Any], Any]:
    flag = name.replace("_", "-")
    if kind is SWITCH:
        return click.option(f"--{flag}/--no-{flag}", default=None, help=help)
    if "=" in kind.entry:  # a flag gives one entry
        flag, help = flag.removesuffix("s"), f"{help} Repeats."
    return click.option(
        f"--{flag}",
        name,
        multiple=bool(kind.entry),
        metavar=kind.entry or "VALUE",
        callback=partial(_read, kind),
        help=help,
    )


def _read(kind: OptionKind, _context: click.Context, flag: click.Parameter, given: Any) -> Any:
    if given in (None, ()):
        return None
    try:
        if "=" in kind.entry:
            return kind.check([_entry(text) for text in given])
        if kind.entry:
            return kind.check([part for text in given for part in kind.parse(text)])
        return kind.read(flag.name or "", given, text=True)
    except DetectError as error:
        raise click.BadParameter(error.message) from None
    except (TypeError, ValueError):
        raise click.BadParameter(f"write it as {kind.entry}") from None


def _entry(text: str) -> tuple[Any, ...]:
    name, _, numbers = text.rpartition("=")
    return name.strip(), *map(float, numbers.split(","))
