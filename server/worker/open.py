"""The one place where a back end is chosen."""

from collections.abc import Sequence

from ssdserve.gpu.device import Device
from ssdserve.models.bundle import Bundle
from ssdserve.server.settings import PipelineSettings
from ssdserve.server.telemetry.recorder import MetricsRecorder
from ssdserve.server.worker.backend import Backend


def open_backend(
    device: Device, bundles: Sequence[Bundle], settings: PipelineSettings, recorder: MetricsRecorder
) -> Backend:
    if device.kind == "cuda":
        from ssdserve.server.worker.gpu import GpuBackend

        return GpuBackend(bundles, settings, recorder)
    from ssdserve.server.worker.cpu import CpuBackend

    return CpuBackend(bundles, settings, recorder)
