"""Loads OpenTelemetry, but only if traces are asked for."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ssdserve.server.telemetry.traces import Tracer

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
        log.warning("no traces are sent without `pip install '.[traces]'` in the clone: %s", error)
    except ValueError as error:
        log.warning("no traces are sent: %s", error)
    return None
