"""Everything that `ssdserve serve` can be told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ssdserve.gpu.device import UseGpu
from ssdserve.limits import MIB, Limits
from ssdserve.preprocess.cache.index import CacheSettings
from ssdserve.schema.model_spec import Engine


@dataclass(frozen=True)
class PipelineSettings:
    """The same in a server and in a `Detector`."""

    limits: Limits = field(default_factory=Limits)
    engine: Engine = "auto"
    max_batch: int = 64
    network_runs: int = 1  # that a batch may take; more make fewer launches, and a longer wait
    gpu_pool_bytes: int = 1536 * MIB
    cache: CacheSettings = field(default_factory=CacheSettings)
    cpu_threads: int = 1  # of each worker's network, on the CPU
    own_process: bool = False  # the worker is alone in its process
    # Each front end's part of a cgroup's memory limit, if there is one.
    arriving_bytes: int | None = None  # for gRPC messages that are not yet whole
    decoding_bytes: int | None = None  # for pixels in Pillow


@dataclass(frozen=True)
class Access:
    certificate: Path | None = None  # PEM files
    key: Path | None = None
    client_ca: Path | None = None
    token_file: Path | None = None
    tokens: tuple[str, ...] = field(default=(), repr=False)  # beside the file's
    allow_anonymous: bool = False
    hosts: frozenset[str] = frozenset()  # our names, beside localhost

    @property
    def has_tokens(self) -> bool:
        return bool(self.tokens or self.token_file)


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
    read_timeout: float
    max_connections: int  # on each port of each front end
    max_connection_age: float | None
    fixed_queue_bytes: bool  # by the user, whatever the memory limit
    log_level: str
    log_format: Literal["json", "text"]
