"""Everything that `ssdserve serve` can be told."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ssdserve.gpu.device import UseGpu
from ssdserve.limits import MIB, Limits
from ssdserve.model_spec import Engine
from ssdserve.preprocess.cache.index import CacheSettings


@dataclass(frozen=True)
class PipelineSettings:
    """The same in a server and in a `Detector`."""

    limits: Limits = field(default_factory=Limits)
    engine: Engine = "auto"
    max_batch: int = 64
    gpu_pool_bytes: int = 1536 * MIB
    cache: CacheSettings = field(default_factory=CacheSettings)
    cpu_threads: int = 1  # of each worker's network, on the CPU


@dataclass(frozen=True)
class Access:
    certificate: Path | None = None  # PEM files
    key: Path | None = None
    client_ca: Path | None = None
    tokens: tuple[str, ...] = field(default=(), repr=False)

    def tls_context(self) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password="")  # never prompt
        if self.client_ca is not None:
            context.load_verify_locations(self.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True)
class ServerSettings:
    models: tuple[Path, ...]  # bundles, or folders of them
    default_model: str | None
    pipeline: PipelineSettings
    access: Access
    host: str
    port: int
    http_port: int | None
    metrics_port: int | None
    use_gpu: UseGpu
    gpus: tuple[int, ...] | None  # one worker each; None picks one card
    workers: int | None  # on the CPU; None follows the CPU limit
    frontends: int | None
    hang_timeout: float
    drain_timeout: float
    max_connection_age: float | None
    log_level: str
    log_format: Literal["json", "text"]
