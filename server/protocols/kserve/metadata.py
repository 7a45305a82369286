"""What the server says of itself and its models, as dicts that are both JSON and messages."""

from typing import Any

from ssdserve import __version__
from ssdserve.errors import DetectError, ErrorCode, quoted
from ssdserve.server.frontend.service import Service
from ssdserve.server.ipc.pool_state import ServedModel
from ssdserve.server.protocols.kserve.inputs import INPUT
from ssdserve.server.protocols.kserve.outputs import OUTPUTS

_PLATFORM = "ssdserve"
_ANY_VERSION = ("", "1")  # Triton numbers versions from 1, and its users' code often says so
_INPUTS = {INPUT: ("BYTES", (-1, 1))}

SERVER: dict[str, Any] = {
    "name": _PLATFORM,
    "version": __version__,
    "extensions": ["model_configuration", "parameters", "binary_tensor_data"],
}


def find_model(service: Service, name: str, version: str) -> ServedModel:
    model = service.pools.current.planner(name).model
    if version not in (*_ANY_VERSION, model.version):
        raise DetectError(
            ErrorCode.UNKNOWN_MODEL,
            f"{model.manifest.name} is at version {model.version}, not {quoted(version)}",
        )
    return model


def model_is_ready(service: Service, name: str, version: str) -> bool:
    try:
        find_model(service, name, version)
    except DetectError:
        return False
    return service.ready


def model_metadata(service: Service, name: str, version: str) -> dict[str, Any]:
    model = find_model(service, name, version)
    inputs, outputs = (
        [{"name": name, "datatype": kind, "shape": shape} for name, (kind, shape) in side.items()]
        for side in (_INPUTS, OUTPUTS)
    )
    return {
        "name": model.manifest.name,
        "versions": [model.version],
        "platform": _PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


def model_config(service: Service, name: str, version: str) -> dict[str, Any]:
    """Given a batch size, Triton leaves the batch axis out of `dims`."""
    inputs, outputs = (
        [
            {
                "name": name,
                "data_type": "TYPE_" + kind.replace("BYTES", "STRING"),
                "dims": shape[1:],
            }
            for name, (kind, shape) in side.items()
        ]
        for side in (_INPUTS, OUTPUTS)
    )
    return {
        "name": find_model(service, name, version).manifest.name,
        "platform": _PLATFORM,
        "max_batch_size": service.admission.limits.max_request_images,
        "input": inputs,
        "output": outputs,
    }


def repository_index(service: Service, ready: bool) -> list[dict[str, Any]]:
    state = "READY" if ready else "UNAVAILABLE"
    return [{"name": m.name, "version": m.version, "state": state} for m in service.info.models]
