"""Claims a port for several front ends to share, and for nobody else."""

import socket
from typing import Any

from ssdserve.errors import SetupError


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "that is not a host's name"
        raise SetupError(f"cannot listen on {address_of(host, port)}: {cause}") from error
    return family, address


def claim_port(host: str, port: int) -> socket.socket:
    """A bound socket that never listens; the claim lasts until it is closed.

    Front ends share the port by SO_REUSEPORT, and so, silently, would a second server. Listening
    once without that option proves that there is none.
    """
    family, address = resolve(host, port)
    try:
        with socket.socket(family) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
            trial.listen()
            address = trial.getsockname()
        claim = socket.socket(family)
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        claim.bind(address)
        # Now another server's trial fails even before our front ends listen.
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except OSError as error:
        raise SetupError(f"cannot listen on {address_of(host, port)}: {error.strerror}") from error
    return claim
