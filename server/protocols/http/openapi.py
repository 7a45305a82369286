"""The document at /openapi.json: the file of that name, and what the code defines elsewhere."""

import json
from importlib.resources import files
from typing import Any, get_args

from ssdserve import __version__
from ssdserve.errors import ErrorCode
from ssdserve.options import KINDS, Options
from ssdserve.server.protocols.kserve.outputs import OUTPUTS

_TYPES = {float: "number", int: "integer", bool: "boolean"}


def document() -> dict[str, Any]:
    described = json.loads(files(__package__).joinpath("openapi.json").read_bytes())
    described["info"]["version"] = __version__
    described["components"]["schemas"] |= {
        "ErrorCode": {"enum": [*ErrorCode]},
        "Output": {"enum": [*OUTPUTS]},
        "Options": _options(["string", "array", "object"]),
        "TextOptions": _options("string"),
    }
    paths, version = described["paths"], {"$ref": "#/components/parameters/version"}
    for path in [path for path in paths if path.startswith("/v2/models/")]:
        ((method, operation),) = paths[path].items()
        twin = operation | {"operationId": operation["operationId"] + "_by_version"}
        paths[path.replace("}", "}/versions/{version}")] = {method: twin, "parameters": [version]}
    return described


def _options(others: str | list[str]) -> dict[str, Any]:
    """`others` is the type of those that are not numbers or switches."""
    properties = {
        name: {
            "type": _TYPES.get(get_args(option.type)[0], others),
            "description": f"{option.metadata['help']} It must be {KINDS[name].form}.",
        }
        for name, option in Options.__dataclass_fields__.items()
    }
    return {"type": "object", "properties": properties}
