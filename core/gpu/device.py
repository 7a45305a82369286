"""Gets a GPU, or the CPU, by the rules of `--use-gpu`. CuPy loads only when a card is wanted."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from ssdserve.errors import SetupError

UseGpu = Literal["yes", "no", "optional", "wait"]

GIB = 1 << 30
MIN_FREE_BYTES = 3 * GIB  # a card with less is busy: the pools and the network would not fit
MIN_CAPABILITY = (7, 5)
MIN_DRIVER_CUDA = 13000
RETRY_SECONDS = 2.0
_INVALID_VALUE = 1
_MEMINFO = Path("/proc/meminfo")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]
    name: str
    index: int | None = None


CPU = Device("cpu", "cpu")


class _BusyError(SetupError):
    """There are cards, and none is free now."""


def acquire(mode: UseGpu, index: int | None = None) -> Device:
    """Card `index`, or the one with the largest share of its memory free, left current.

    `yes` fails with the reason, `optional` logs it and gives the CPU, and `wait` outwaits busy
    cards, but fails where waiting cannot help.
    """
    if mode not in get_args(UseGpu):
        raise SetupError(f"use_gpu is {mode!r}; choose from {', '.join(get_args(UseGpu))}")
    if mode == "no":
        return CPU
    try:
        device = _acquire_card(mode, index)
    except SetupError as error:
        if mode != "optional":
            raise SetupError(f"no usable GPU: {error}. `ssdserve doctor` says more.") from error
        log.warning(
            "RUNNING ON THE CPU, which is far slower, because there is no usable GPU: %s. "
            "`ssdserve doctor` says more; `--use-gpu no` silences this.",
            error,
        )
        return CPU
    log.info("using GPU %d, %s", device.index, device.name)
    return device


def gpu_count() -> int:
    """The cards that CUDA shows this process, busy or not. Creates no context."""
    try:
        return _count(_cuda())
    except SetupError:
        return 0


def memory(index: int | None = None) -> tuple[int, int]:
    """The free and total bytes of the current card. A caller that knows its `index` gives it.

    On a card that shares the host's memory, such as a Jetson or DGX Spark, CUDA counts the page
    cache as used, although Linux gives it up on demand.
    """
    runtime = _cuda().runtime
    free, total = runtime.memGetInfo()
    index = runtime.getDevice() if index is None else index
    if runtime.deviceGetAttribute(runtime.cudaDevAttrIntegrated, index):
        (kib,) = re.findall(r"^MemAvailable: +(\d+)", _MEMINFO.read_text(), re.MULTILINE)
        free = min(max(free, 1024 * int(kib)), total)
    return free, total


def missing_from_onnxruntime() -> str | None:
    """The reason, if ONNX Runtime has failed on a card for which its wheels have no code."""
    capability = _cuda().Device().compute_capability
    if capability not in ("100", "103"):
        return None
    return (
        f"onnxruntime-gpu has no code for this card (sm_{capability}), so only models that the "
        "fused engine covers run on it, unless you build ONNX Runtime for it"
    )


def _acquire_card(mode: UseGpu, index: int | None) -> Device:
    cuda = _cuda()
    cards = _usable_cards(cuda, index)
    started = time.monotonic()
    failures = 0
    while True:
        try:
            # Failure ends a `yes`, so its only candidate needs no trial context, which is slow.
            lone = mode == "yes" and len(cards) == 1
            device = _open_first(cuda, cards if lone else _freest_first(cuda, cards))
            break
        except _BusyError as error:
            if failures and mode != "wait":
                raise
            if failures % 30 == 0:
                log.warning("waiting for a GPU (%.0f s): %s", time.monotonic() - started, error)
            failures += 1
            time.sleep(RETRY_SECONDS)
    if failures:
        log.warning("got a GPU after %.0f s", time.monotonic() - started)
        _clear_last_error(cuda)
    return device


def _cuda() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise SetupError(f"CuPy does not load ({str(error).strip()})") from error
    return cupy.cuda


def driver_cuda_version() -> str:
    """The newest CUDA that the driver supports. Raises SetupError if that is too old."""
    version = _cuda().runtime.driverGetVersion()
    spelt = f"{version // 1000}.{version % 1000 // 10}"
    if version == 0:
        raise SetupError("no NVIDIA driver is loaded")
    if version < MIN_DRIVER_CUDA:
        raise SetupError(
            f"the NVIDIA driver supports CUDA {spelt}, and CUDA 13 needs driver 580 or later"
        )
    return spelt


def _count(cuda: Any) -> int:
    driver_cuda_version()
    try:
        return int(cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise SetupError(f"CUDA finds no card ({error})") from error


def _usable_cards(cuda: Any, index: int | None) -> list[Device]:
    count = _count(cuda)
    if index is not None and not 0 <= index < count:
        raise SetupError(f"there is no GPU {index}: CUDA shows {count}, numbered from 0")
    try:
        cuda.nvrtc.getVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise SetupError(
            "the CUDA 13 libraries are missing; install ssdserve's `cuda` extra"
        ) from error
    cards, faults = [], []
    for number in range(count) if index is None else [index]:
        properties = cuda.runtime.getDeviceProperties(number)
        card = Device("cuda", properties["name"].decode(), number)
        if (properties["major"], properties["minor"]) >= MIN_CAPABILITY:
            cards.append(card)
        else:
            faults.append(_describe(card, "is older than compute capability 7.5"))
    if not cards:
        raise SetupError("; ".join(faults) or "CUDA finds no card")
    return cards


def _freest_first(cuda: Any, cards: list[Device]) -> list[Device]:
    shares, faults = {}, []
    for card in cards:
        # A context of our own, because the runtime's cannot be given back through CuPy, and each
        # holds hundreds of megabytes.
        try:
            context = cuda.driver.ctxCreate(card.index)
            try:
                shares[card] = _free_share(card)
            finally:
                cuda.driver.ctxDestroy(context)
        except (RuntimeError, _BusyError) as error:
            faults.append(_describe(card, f"is busy: {error}"))
    if not shares:
        raise _BusyError("; ".join(faults))
    return sorted(shares, key=shares.__getitem__, reverse=True)


def _open_first(cuda: Any, cards: list[Device]) -> Device:
    faults = []
    for card in cards:
        try:
            cuda.runtime.setDevice(card.index)
            _free_share(card)  # another process may have come since the card was measured
            return card
        except (RuntimeError, _BusyError) as error:
            faults.append(_describe(card, f"is busy: {error}"))
    raise _BusyError("; ".join(faults))


def _free_share(card: Device) -> float:
    free, total = memory(card.index)
    if free < MIN_FREE_BYTES:
        raise _BusyError(
            f"{free / GIB:.1f} of {total / GIB:.1f} GiB are free, "
            f"and {MIN_FREE_BYTES // GIB} are needed"
        )
    return float(free / total)


def _clear_last_error(cuda: Any) -> None:
    """A failed call stays in the thread's last-error slot, where a later check would blame it on a
    kernel. CuPy's only way to `cudaGetLastError`, which empties it, is to check a bad status."""
    with suppress(RuntimeError):
        cuda.runtime.check_status(_INVALID_VALUE)


def _describe(card: Device, fault: str) -> str:
    return f"GPU {card.index} ({card.name}) {fault}"
