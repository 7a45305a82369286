"""Hears of each request once, as it ends, and turns that into metrics and spans."""

import logging
import os
from typing import TYPE_CHECKING

from ssdserve.server.telemetry.recorder import MetricsRecorder

if TYPE_CHECKING:
    from ssdserve.server.frontend.call import Timing
    from ssdserve.server.telemetry.traces import Span, Tracer

log = logging.getLogger(__name__)

_ENDPOINTS = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"


def start_tracer() -> "Tracer | None":
    """If the standard variables ask for one. A cluster may set them for every pod, so a server
    that cannot trace says so and serves."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "")
    disabled = exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if disabled or not (exporter or any(map(os.environ.get, _ENDPOINTS))):
        return None
    try:
        from ssdserve.server.telemetry.traces import Tracer

        return Tracer()
    except ImportError as error:
        log.warning("no traces are sent without `pip install 'ssdserve[traces]'`: %s", error)
    except ValueError as error:
        log.warning("no traces are sent: %s", error)
    return None


class RequestObserver:
    tracer: "Tracer | None" = None

    def __init__(self, recorder: MetricsRecorder) -> None:
        self._recorder = recorder

    def ended(
        self,
        code: str,
        model: str = "",
        images: int = 0,
        failed_images: int = 0,
        timing: "Timing | None" = None,
        span: "Span | None" = None,
        request_id: str = "",
    ) -> None:
        """`code` is ok, cancelled or an ErrorCode. `model` is empty or a served model's name, never
        a caller's word. Only an answered request has images and a timing."""
        if timing is not None and code == "ok":
            stages = timing.intake, timing.queue, timing.decode, timing.network, timing.total
            self._recorder.answered(model, (images, failed_images, *stages))
        elif code != "ok":  # else it was a question, such as for the list of models
            self._recorder.count("requests", code)
            if model:
                self._recorder.count("model_requests", model, code)
        if span is not None:
            span.end(code, model, images, failed_images, timing, request_id)
