"""The `ssdserve` command. Each subcommand is a module with a click `command`, loaded on use."""

import io
import signal
import sys
from importlib import import_module
from typing import Any

import click

from ssdserve import __version__
from ssdserve.errors import DetectError, SetupError
from ssdserve.scripts.output.terminal import plain

_COMMANDS = "demo serve detect video import download evaluate loadtest bench doctor health"
_MODULES = {name: name for name in _COMMANDS.split()} | {"import": "import_model"}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        return import_module(f"ssdserve.scripts.commands.{_MODULES[cmd_name]}").command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] == "serve":  # a reload asked for during the start waits for the supervisor
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            ctx.call_on_close(lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask))
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the output's code page
            sys.stdout.reconfigure(errors="backslashreplace")
        # Unwinding stops a server that the command started, and removes a partial download.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # the reader has had enough, and click leaves in silence
        except (DetectError, SetupError, OSError) as error:
            lines = [plain(line) for line in str(error).split("\n")]
            raise click.ClickException("\n".join(lines)) from error
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(__version__, prog_name="ssdserve")
def main() -> None:
    """JPEGs in, boxes out."""
