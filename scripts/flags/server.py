"""What a command detects with: the user's server, or else a Detector in its own process."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, get_args

import click

from ssdserve.client.connection import Security
from ssdserve.client.sync import Client
from ssdserve.gpu.device import UseGpu
from ssdserve.scripts.flags.connection import security_flags

if TYPE_CHECKING:
    from ssdserve.server.detector import Detector

use_gpu_flag = click.option(
    "--use-gpu",
    type=click.Choice(get_args(UseGpu)),
    default="optional",
    envvar="SSDSERVE_USE_GPU",
    show_envvar=True,
    help="Where the model runs in this process.",
)


@dataclass(frozen=True)
class Target:
    server: str | None
    model: str | None
    use_gpu: UseGpu
    security: Security

    @property
    def model_name(self) -> str | None:
        """What to ask the server for. A Detector's default is the model that it was given."""
        return self.model if self.server else None

    @contextmanager
    def connect(self) -> Iterator["Client | Detector"]:
        if self.server:
            with Client(self.server, self.security) as client:
                yield client
            return
        # Not at the top: calling the user's server needs none of a server's libraries.
        from ssdserve.server.detector import Detector

        with Detector(self.model, use_gpu=self.use_gpu) as detector:
            gc.freeze()  # or each full collection would walk the libraries' objects
            try:
                yield detector
            finally:
                gc.unfreeze()


def target_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, which gets them as one argument, `target`."""

    @click.option(
        "--server",
        metavar="HOST:PORT",
        envvar="SSDSERVE_SERVER",
        show_envvar=True,
        help="A running server, or several with commas. Without it, the model runs here.",
    )
    @click.option(
        "--model",
        metavar="DIR|NAME",
        help="A bundle or a catalogue name; with --server, one of that server's models.",
    )
    @use_gpu_flag
    @security_flags
    @wraps(function)
    def with_target(
        server: str | None, model: str | None, use_gpu: UseGpu, security: Security, **rest: Any
    ) -> Any:
        return function(target=Target(server, model, use_gpu, security), **rest)

    return with_target
