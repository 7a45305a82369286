"""What a server says of itself."""

from dataclasses import dataclass

from ssdserve.errors import DetectError, ErrorCode, invalid, quoted
from ssdserve.limits import Limits
from ssdserve.options import Options


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: str  # the number of its folder, or a plain bundle's content hash
    labels: tuple[str, ...]
    class_ids: tuple[int, ...]
    input_width: int
    input_height: int
    defaults: Options
    engine: str
    precision: str = ""  # what the network runs in: fp32, fp16 or int8
    digest: str = ""  # the bundle's content hash; a 0.2.0 server gives it only as `version`

    @property
    def numbered(self) -> bool:
        """Whether it comes from a version's folder, such as `det/2`."""
        return self.digest not in ("", self.version)

    @property
    def reference(self) -> str:
        """What a request calls exactly this model: `det@2`, or a plain bundle's name."""
        return f"{self.name}@{self.version}" if self.numbered else self.name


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

    def model(self, name: str | None = None) -> ModelInfo:
        """The model that would answer a request: `det` is that model's highest version, `det@1` a
        particular one, and no name the server's default. Raises as such a request would."""
        if not (name := name or self.default_model):
            raise invalid(f"name a model, since the server has no --default-model: {self._names}")
        if versions := [model for model in self.models if model.name == name]:
            return max(versions, key=lambda model: int(model.version) if model.numbered else 0)
        base, _, version = name.rpartition("@")
        for model in self.models:
            # Triton numbers versions from 1, and its users' code often asks for that one.
            known = (model.version,) if model.numbered else (model.version, "1")
            if model.name == base and version in known:
                return model
        message = f"unknown model {quoted(name)}; the server has {self._names}"
        raise DetectError(ErrorCode.UNKNOWN_MODEL, message)

    @property
    def _names(self) -> str:
        return ", ".join(model.reference for model in self.models)
