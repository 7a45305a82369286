"""What to send, where, and how hard."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ssdserve.client.connection import Security


@dataclass(frozen=True)
class Endpoint:
    address: str  # or several, with commas
    security: Security = field(default_factory=Security)
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    timeout: float = 10.0  # seconds a request
    protocol: Literal["grpc", "open inference", "http"] = "grpc"  # only the first has streams


@dataclass(frozen=True)
class Load:
    """One step of a test. A `rate` makes it an open loop, and then `concurrency` is unused."""

    concurrency: int = 1  # requests in flight
    rate: float | None = None  # images a second
    batch: int = 1  # images a request
    stream: bool = False
    seconds: float = 10.0
    warmup: float = 2.0

    def __str__(self) -> str:
        if self.rate is None:
            return f"{self.concurrency} in flight"
        return f"{self.rate:.2g}/s" if self.rate < 10 else f"{self.rate:,.0f}/s"
