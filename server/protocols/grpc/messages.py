"""Between `ssdserve.v1` messages and the internal call."""

from dataclasses import asdict
from functools import lru_cache
from itertools import repeat
from typing import Any

from ssdserve.errors import DetectError
from ssdserve.info import ServerInfo
from ssdserve.inputs import Image, RawPixels
from ssdserve.options import NO_OPTIONS, Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from, options_message
from ssdserve.server.frontend.call import Call, Content, Images

_CACHED_OPTIONS_BYTES = 4096
_FORMATS: dict[int, Any] = {
    number: name.removeprefix("PIXEL_FORMAT_").lower() for name, number in pb.PixelFormat.items()
}


def call_of(
    request: pb.DetectRequest,
    timeout: float | None,
    files: list[memoryview] | None = None,
    with_options: bool = True,
) -> Call:
    """`timeout` is what is left of the gRPC deadline. `files` were left out of the message."""
    if request.HasField("timeout_ms") and (timeout is None or request.timeout_ms < timeout * 1e3):
        timeout = request.timeout_ms / 1e3
    options = _options_of(request.options) if request.HasField("options") else NO_OPTIONS
    if files is not None and not with_options:
        images = Images(files, [image.id for image in request.images], {}, True)
    else:
        images = Images.of(list(map(_image_of, request.images, files or repeat(None))))
    return Call(images, options, request.model, timeout, request.id)


def models_of(info: ServerInfo) -> pb.ListModelsResponse:
    return pb.ListModelsResponse(
        models=[
            asdict(model) | {"defaults": options_message(model.defaults)} for model in info.models
        ],
        default_model=info.default_model,
        device=info.device,
        limits=asdict(info.limits),
        server_version=info.server_version,
        load_failures=[asdict(failure) for failure in info.load_failures],
    )


def _image_of(image: pb.Image, file: memoryview | None) -> Image[Content]:
    try:
        options = _options_of(image.options) if image.HasField("options") else None
    except DetectError as error:
        return Image(DetectError(error.code, error.message), image.id)
    if file is not None:
        return Image(file, image.id, options)
    if not image.HasField("raw"):
        return Image(image.encoded, image.id, options)
    raw = image.raw
    pixels = RawPixels(raw.data, raw.width, raw.height, _FORMATS.get(raw.format, "unknown"))
    return Image(pixels, image.id, options)


def _options_of(message: pb.Options) -> Options:
    """Callers repeat their options, which are slow to check."""
    data = message.SerializeToString()
    return _known_options(data) if len(data) <= _CACHED_OPTIONS_BYTES else options_from(message)


@lru_cache(maxsize=1024)
def _known_options(data: bytes) -> Options:
    return options_from(pb.Options.FromString(data))
