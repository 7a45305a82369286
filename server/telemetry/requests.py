"""Hears of each request once, as it ends, and turns that into metrics and spans."""

from typing import TYPE_CHECKING

from ssdserve.server.telemetry.recorder import MetricsRecorder

if TYPE_CHECKING:
    from ssdserve.server.frontend.call import Timing
    from ssdserve.server.telemetry.traces import Span, Tracer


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
