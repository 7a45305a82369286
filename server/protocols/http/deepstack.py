"""DeepStack's and CodeProject.AI's routes, which Frigate, Home Assistant and Blue Iris speak."""

import math
from dataclasses import replace
from typing import Any

from aiohttp import web

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import DetectError, invalid, quoted
from ssdserve.limits import Limits
from ssdserve.options import KINDS, Options
from ssdserve.results import Detection, Result
from ssdserve.server.frontend.call import Call
from ssdserve.server.frontend.service import Service
from ssdserve.server.protocols.http.detect import NO_IMAGE, REQUEST, with_query
from ssdserve.server.protocols.http.uploads import Upload, Uploads
from ssdserve.server.protocols.parameters import amount_of, options_of

PREFIXES = "/v1/vision/", "//v1/vision/"  # clients join a URL that ends in a slash to the path

_MIN_CONFIDENCE = 0.4  # DeepStack's default
# Frigate has room for this many and raises on one more. It alone sends no min_confidence.
_FRIGATE_ROWS = 20
_ROWS = 100  # for the others, who expect every object; a model's own default may be as low as 10
# These clients know COCO's names only, and Frigate stops reading at the first other one.
_COCO_SPELLINGS = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


class DeepStackApi:
    def __init__(self, service: Service, uploads: Uploads) -> None:
        self._service = service
        self._uploads = uploads

    async def detect(self, request: web.Request) -> web.Response:
        upload = await self._uploads.read(request, key_in_form=True)
        call = _call_of(upload, request, self._service.limits)
        reply = await self._service.detect(call, request[REQUEST])
        (result,) = reply.results
        detections = result.detections
        timing = reply.timing
        body = {
            "success": True,
            "predictions": [_prediction(found, result) for found in detections],
            "count": len(detections),
            "message": f"Found {len(detections)} objects",
            "duration": 0,  # as in DeepStack
            "inferenceMs": round(timing.network * 1e3),
            "processMs": round(timing.total * 1e3),
        }
        return web.json_response(body)

    async def models(self, request: web.Request) -> web.Response:
        await self._uploads.read(request, key_in_form=True)
        names = list(dict.fromkeys(model.name for model in self._service.info.models))
        return web.json_response({"success": True, "models": names})


def error_body(error: DetectError) -> dict[str, Any]:
    return {"success": False, "error": error.message, "duration": 0}


def _call_of(upload: Upload, request: web.Request, limits: Limits) -> Call:
    """Our options go in the form or the URL. Other form fields are ignored, as in DeepStack."""
    if len(upload.images) != 1:
        raise invalid("this route takes one image a request" if upload.images else NO_IMAGE)
    known = {n: v for n, v in upload.fields.items() if v and (n in KINDS or n == "min_confidence")}
    parameters = with_query(known, request)
    given = parameters.pop("min_confidence", "")
    options = options_of(parameters)
    if given:
        if (confidence := amount_of("min_confidence", given)) > 1:
            raise invalid(f"min_confidence is {quoted(given)}; it must be a number from 0 to 1")
        # Clients send theirs unasked, so with both given, a box has to meet both.
        options = replace(options, min_score=max(confidence, options.min_score or 0))
    most = min(_ROWS if given else _FRIGATE_ROWS, limits.max_detections)
    options = options.over(Options(min_score=_MIN_CONFIDENCE, max_detections=most))
    return Call(ImageBatch.of(upload.images), options, request.match_info.get("model", ""))


def _prediction(found: Detection, image: Result) -> dict[str, Any]:
    """In the whole pixels that cover the box."""
    more = found.to_dict() if found.keypoints or found.zones else {}
    return {
        "label": _COCO_SPELLINGS.get(found.label, found.label),
        "confidence": round(found.score, 5),
        "x_min": math.floor(found.box.x1),
        "y_min": math.floor(found.box.y1),
        "x_max": min(math.ceil(found.box.x2), image.width),
        "y_max": min(math.ceil(found.box.y2), image.height),
        **{name: more[name] for name in ("keypoints", "zones") if name in more},
    }
