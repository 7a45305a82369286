"""The `ssdserve` command. Each subcommand is a module with a click `command`, loaded on use."""

from importlib import import_module
from typing import Any

import click

from ssdserve import __version__
from ssdserve.errors import DetectError, SetupError

_MODULES = {
    "demo": "demo",
    "serve": "serve",
    "detect": "detect",
    "import": "import_model",
    "download": "download",
    "evaluate": "evaluate",
    "loadtest": "loadtest.command",
    "bench": "bench.command",
    "doctor": "doctor",
    "health": "health",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        return import_module(f"ssdserve.scripts.{_MODULES[cmd_name]}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (DetectError, SetupError) as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(__version__, prog_name="ssdserve")
def main() -> None:
    """JPEGs in, boxes out."""
