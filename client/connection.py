"""How a client reaches a server: addresses, TLS and tokens."""

import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from ssdserve.errors import SetupError

DEFAULT_PORT = 50051
DEFAULT_ADDRESS = f"localhost:{DEFAULT_PORT}"

Metadata = tuple[tuple[str, str], ...]

_CHANNEL_OPTIONS: dict[str, Any] = {
    # Equal channels would share one connection, and so reach only one front end.
    "grpc.use_local_subchannel_pool": 1,
    # A name with several addresses, such as a headless Service, spreads calls over them all.
    "grpc.lb_policy_name": "round_robin",
    "grpc.dns_min_time_between_resolutions_ms": 2000,
    "grpc.max_receive_message_length": -1,
    # gRPC's own backoff grows to two minutes, long after a restarted server is back.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.min_reconnect_backoff_ms": 5000,  # despite its name, the time allowed for connecting
    # A machine that loses power closes no connection, and its calls would wait for ever. Pings go
    # out only during a call, and only after this long a silence.
    "grpc.keepalive_time_ms": 10_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.ping_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclass(frozen=True)
class Security:
    """`ca`, `cert` and `key` are paths of PEM files, and each implies TLS."""

    tls: bool = False
    ca: str | os.PathLike[str] | None = None  # unset: the usual public authorities
    cert: str | os.PathLike[str] | None = None  # with `key`, for mutual TLS
    key: str | os.PathLike[str] | None = None
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise SetupError("mutual TLS needs both a certificate and its key")
        if self.token is not None:
            token = self.token.strip()
            if not (token and token.isascii() and token.isprintable()):
                raise SetupError("a token is one line of printable ASCII, and not empty")
            object.__setattr__(self, "token", token)

    @property
    def metadata(self) -> Metadata:
        """What to pass as `metadata=` with every call."""
        return () if self.token is None else (("authorization", f"Bearer {self.token}"),)

    def channel(self, address: str) -> grpc.Channel:
        """A channel with a connection of its own."""
        return self._open(grpc, address)

    def aio_channel(self, address: str) -> grpc.aio.Channel:
        return self._open(grpc.aio, address)

    def _open(self, api: Any, address: str) -> Any:
        options = list(_CHANNEL_OPTIONS.items())
        if address.startswith(("localhost:", "127.", "[::1]")):
            options.append(("grpc.enable_http_proxy", 0))  # a proxy's loopback is not ours
        if self.tls or self.ca is not None or self.cert is not None:
            return api.secure_channel(address, self._credentials(), options)
        return api.insecure_channel(address, options)

    def _credentials(self) -> grpc.ChannelCredentials:
        # gRPC reports a bad PEM file only later, as a failure to connect.
        check = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ca, key, cert = _pem(self.ca), _pem(self.key), _pem(self.cert)
        try:
            if self.ca is not None:
                check.load_verify_locations(self.ca)
        except ssl.SSLError as error:
            raise SetupError(f"{self.ca} holds no PEM certificate") from error
        try:
            if self.cert is not None:
                check.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            raise SetupError(
                f"{self.cert} and {self.key} are not a PEM certificate and its unencrypted key"
            ) from error
        return grpc.ssl_channel_credentials(ca, key, cert)


def addresses_of(given: str | Sequence[str]) -> list[str]:
    """gRPC targets, from one address, a list of them, or a list with commas."""
    if isinstance(given, str):
        given = [given] if given.startswith(("ipv4:", "ipv6:")) else given.split(",")
    addresses = [address.strip() for address in given if address.strip()]
    if not addresses:
        raise SetupError("no server address was given")
    for address in addresses:
        if address.startswith(("http://", "https://", "grpc://")):
            raise SetupError(f"{address!r} is a URL; give the server's gRPC address as HOST:PORT")
        # gRPC would look a lone port up as a name, and wrap one that is too high round to another.
        match = re.fullmatch(r"(?:([^:]*|\[.*\]):)?([0-9]+)", address)
        if not address.isprintable() or (match and (not match[1] or int(match[2]) > 65535)):
            raise SetupError(f"{address!r} is not HOST:PORT, such as {DEFAULT_ADDRESS}")
    return [a if ":" in a and not a.endswith("]") else f"{a}:{DEFAULT_PORT}" for a in addresses]


def _pem(path: str | os.PathLike[str] | None) -> bytes | None:
    try:
        return None if path is None else Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from error
