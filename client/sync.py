"""The blocking client."""

from collections.abc import Sequence

from ssdserve.calls.methods import Caller
from ssdserve.client.connection import DEFAULT_ADDRESS, Security
from ssdserve.client.transport import GrpcTransport


class Client(Caller):
    """Calls one server or balances over several. Threads may share one.

    `retry_seconds` bounds how long a request is repeated while a server is busy or restarting.
    """

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        security: Security | None = None,
        *,
        connections: int = 4,
        retry_seconds: float = 30.0,
    ) -> None:
        super().__init__(GrpcTransport(address, security, connections, retry_seconds))
