"""What a server says of itself."""

from dataclasses import dataclass

from ssdserve.limits import Limits
from ssdserve.options import Options


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str
    labels: tuple[str, ...]
    class_ids: tuple[int, ...]
    input_width: int
    input_height: int
    defaults: Options
    engine: str


@dataclass(frozen=True)
class LoadFailure:
    model: str
    message: str


@dataclass(frozen=True)
class ServerInfo:
    models: tuple[ModelInfo, ...]
    default_model: str | None
    device: str
    limits: Limits
    server_version: str
    load_failures: tuple[LoadFailure, ...] = ()
