"""What the server says of itself and its models, as dicts that are both JSON and messages."""

from typing import Any

from ssdserve import __version__
from ssdserve.errors import DetectError
from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.pool_state import ServedModel
from ssdserve.server.protocols.kserve.inputs import INPUT
from ssdserve.server.protocols.kserve.outputs import OUTPUTS

_PLATFORM = "ssdserve"
_TENSORS: dict[str, dict[str, Any]] = {"input": {INPUT: ("BYTES", (-1, 1))}, "output": OUTPUTS}


def server_metadata(_: Service) -> dict[str, Any]:
    extensions = ["model_configuration", "parameters", "binary_tensor_data"]
    return {"name": _PLATFORM, "version": __version__, "extensions": extensions}


def repository_index(service: Service) -> list[dict[str, Any]]:
    state = "READY" if service.ready else "UNAVAILABLE"
    return [{"name": m.name, "version": m.version, "state": state} for m in service.info.models]


def versioned(service: Service, model: str, version: str = "") -> str:
    """The protocol's two fields as the one name that a call has, such as `det@1`."""
    if not version:
        return model
    return f"{model or find_model(service, model).manifest.name}@{version}"


def find_model(service: Service, model: str, version: str = "") -> ServedModel:
    return service.pools.current.planner(versioned(service, model, version)).model


def model_ready(service: Service, model: str, version: str = "") -> dict[str, Any]:
    try:
        find_model(service, model, version)
    except DetectError:
        return {"name": model, "ready": False}
    return {"name": model, "ready": service.ready}


def model_metadata(service: Service, model: str, version: str = "") -> dict[str, Any]:
    found = find_model(service, model, version)
    name, versions = found.manifest.name, [found.version]
    if not version and model != found.reference:
        versions = [each.version for each in service.info.models if each.name == name]
    described = {"name": name, "versions": versions, "platform": _PLATFORM}
    return described | {
        f"{side}s": [{"name": n, "datatype": k, "shape": s} for n, (k, s) in tensors.items()]
        for side, tensors in _TENSORS.items()
    }


def model_config(service: Service, model: str, version: str = "") -> dict[str, Any]:
    """Given a batch size, Triton leaves the batch axis out of `dims`."""
    name = find_model(service, model, version).manifest.name
    most = service.limits.max_request_images
    return {"name": name, "platform": _PLATFORM, "max_batch_size": most} | {
        side: [
            {"name": n, "data_type": "TYPE_" + kind.replace("BYTES", "STRING"), "dims": shape[1:]}
            for n, (kind, shape) in tensors.items()
        ]
        for side, tensors in _TENSORS.items()
    }
