"""The flags of every command that calls a server."""

import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from ssdserve.client.connection import Security
from ssdserve.errors import SetupError
from ssdserve.server.system.credentials import read_tokens

TOKEN_VARIABLE = "SSDSERVE_TOKEN"
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _flag(name: str, variable: str, text: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(name, envvar=variable, show_envvar=True, help=text, **settings)


# The server's own certificate is in SSDSERVE_TLS_CERT, so these have other names: a health
# check runs in the server's environment.
_FLAGS = (
    _flag("--tls", "SSDSERVE_TLS", "Use TLS, trusting the public authorities.", is_flag=True),
    _flag("--ca", "SSDSERVE_CA", "Use TLS, trusting this PEM file.", type=_FILE),
    _flag("--cert", "SSDSERVE_CERT", "The client's certificate, for mutual TLS.", type=_FILE),
    _flag("--key", "SSDSERVE_KEY", "That certificate's key.", type=_FILE),
    _flag(
        "--token-file",
        "SSDSERVE_TOKEN_FILE",
        f"A file of bearer tokens, of which the first is used; or set {TOKEN_VARIABLE}.",
        type=_FILE,
    ),
)


def security_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags to a click command, which gets them as one argument, `security`."""

    @wraps(function)
    def with_security(
        *arguments: Any,
        tls: bool,
        ca: Path | None,
        cert: Path | None,
        key: Path | None,
        token_file: Path | None,
        **rest: Any,
    ) -> Any:
        security = Security(tls, ca, cert, key, _token(token_file))
        return function(*arguments, security=security, **rest)

    for flag in reversed(_FLAGS):
        with_security = flag(with_security)
    return with_security


def _token(file: Path | None) -> str | None:
    """Never a flag's value, which every user of the machine can read in the process list."""
    if file is None:
        return os.environ.get(TOKEN_VARIABLE) or None
    tokens, faults = read_tokens(file)
    if faults:
        raise SetupError("\n".join(faults))
    return tokens[0]
