"""JPEGs in, boxes out. The public names load on first use, so a client never pays for CUDA."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssdserve.client.aio import AsyncClient
    from ssdserve.client.connection import Security
    from ssdserve.client.sync import Client
    from ssdserve.errors import DetectError, ErrorCode, SetupError
    from ssdserve.info import ModelInfo, ServerInfo
    from ssdserve.inputs import Image, RawPixels
    from ssdserve.options import Options, Region, Tiles, Zone
    from ssdserve.results import Box, Detection, Point, Result, ResultBatch
    from ssdserve.server.detector import Detector
    from ssdserve.video.cameras import Camera
    from ssdserve.video.events import Event
    from ssdserve.video.frames import Frame
    from ssdserve.video.pipeline import detect_video

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__version__ = "0.3.0"
__all__ = [
    "AsyncClient",
    "Box",
    "Camera",
    "Client",
    "DetectError",
    "Detection",
    "Detector",
    "ErrorCode",
    "Event",
    "Frame",
    "Image",
    "ModelInfo",
    "Options",
    "Point",
    "RawPixels",
    "Region",
    "Result",
    "ResultBatch",
    "Security",
    "ServerInfo",
    "SetupError",
    "Tiles",
    "Zone",
    "detect_video",
]

_HOMES = {
    "client.aio": ("AsyncClient",),
    "client.connection": ("Security",),
    "client.sync": ("Client",),
    "errors": ("DetectError", "ErrorCode", "SetupError"),
    "info": ("ModelInfo", "ServerInfo"),
    "inputs": ("Image", "RawPixels"),
    "options": ("Options", "Region", "Tiles", "Zone"),
    "results": ("Box", "Detection", "Point", "Result", "ResultBatch"),
    "video.cameras": ("Camera",),
    "video.events": ("Event",),
    "video.frames": ("Frame",),
    "video.pipeline": ("detect_video",),
    "server.detector": ("Detector",),
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"ssdserve.{module}"), name)
    raise AttributeError(f"module 'ssdserve' has no attribute {name!r}")
