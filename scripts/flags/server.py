"""The server that a command calls: the user's, or one started for as long as the command runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, get_args

import click

from ssdserve.client.connection import Security
from ssdserve.client.sync import Client
from ssdserve.gpu.device import UseGpu
from ssdserve.scripts.flags.connection import security_flags

use_gpu_flag = click.option(
    "--use-gpu",
    type=click.Choice(get_args(UseGpu)),
    default="optional",
    envvar="SSDSERVE_USE_GPU",
    show_envvar=True,
    help="For the server that this command starts.",
)

# These describe the user's standing server. Ours is private, and must not ask for that one's
# token, take its ports, or look for its models.
_NOT_INHERITED = (
    "SSDSERVE_DEFAULT_MODEL",
    "SSDSERVE_HTTP_PORT",
    "SSDSERVE_METRICS_PORT",
    "SSDSERVE_TLS_CERT",
    "SSDSERVE_TLS_CLIENT_CA",
    "SSDSERVE_TLS_KEY",
    "SSDSERVE_TOKEN",
    "SSDSERVE_TOKEN_FILE",
)


@dataclass(frozen=True)
class Target:
    server: str | None
    model: str | None
    use_gpu: UseGpu
    security: Security

    @property
    def model_name(self) -> str | None:
        """What to ask the server for. One of our own has only the one model."""
        return self.model if self.server else None

    @contextmanager
    def connect(self) -> Iterator[Client]:
        if self.server:
            with Client(self.server, self.security) as client:
                yield client
            return
        # Not at the top: calling the user's server needs none of a server's libraries.
        from ssdserve.models.catalogue import resolve_model
        from ssdserve.scripts.local_server import local_server

        flags = ("--model", str(resolve_model(self.model)), "--use-gpu", self.use_gpu)
        dropped = {*_NOT_INHERITED, *(["SSDSERVE_GPUS"] if self.use_gpu == "no" else [])}
        env = {name: value for name, value in os.environ.items() if name not in dropped}
        with local_server(*flags, env=env) as server, Client(server.address) as client:
            yield client


def target_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, which gets them as one argument, `target`."""

    @click.option(
        "--server",
        metavar="HOST:PORT",
        envvar="SSDSERVE_SERVER",
        show_envvar=True,
        help="A running server, or several with commas. Without it, one is started.",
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
