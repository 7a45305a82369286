"""Cuts a `Detector`'s sources into calls, with little Python for each file in memory or on disk."""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from ssdserve.calls.sources import Source, size_of, to_image
from ssdserve.errors import DetectError, invalid
from ssdserve.inputs import Image
from ssdserve.limits import MIB
from ssdserve.options import Options
from ssdserve.results import Result
from ssdserve.server.frontend.call import Content, DevicePixels, Images

CHUNK_BYTES = 24 * MIB
_ON_HOST = 1, 3  # DLPack's device types: ordinary and pinned memory
_DEVICE_SHARE = 8  # a chunk may hold this many times more on the GPU


@dataclass
class Paths:
    """Files to be read off the caller's thread. They are their own ids."""

    names: list[str] = field(default_factory=list)


class Chunker:
    def __init__(self, most_images: int, max_bytes: int, gpu: int | None) -> None:
        self._most_images = most_images
        self._max_bytes = max_bytes
        self._gpu = gpu

    def chunks(self, sources: Iterable[Source], lasting: bool) -> Iterator[Images | Paths]:
        """Nothing is copied if the sources are `lasting`. An iterator may reuse its buffer."""
        images, paths, size = Images([], [], {}, True), Paths(), 0
        settled = False  # one wait serves all the device arrays of a list
        most = self._most_images // 4  # at first, so that the stages soon overlap
        source: Any
        for index, source in enumerate(sources):
            if index == 3 * most and most < self._most_images:
                most *= 2
            kind = type(source)
            if kind is str or (kind is not bytes and isinstance(source, PurePath)):
                paths.names.append(source if kind is str else os.fspath(source))
                if images.contents:
                    yield images
                    images, size = Images([], [], {}, True), 0
                if len(paths.names) >= most:
                    yield paths
                    paths = Paths()
                continue
            if paths.names:
                yield paths
                paths = Paths()
            if kind is bytes or (kind is memoryview and _can_stay(source, lasting)):
                images.contents.append(source)
                images.ids.append(str(index))
                size += len(source)
            elif settled and (image := self._as_it_is(source, index)):
                add(images, image)
            else:
                size += add(images, self.image(source, index, lasting))
                settled |= lasting and type(images.contents[-1]) is DevicePixels
            if size > CHUNK_BYTES or len(images.contents) >= most:
                yield images
                images, size = Images([], [], {}, True), 0
        if paths.names or images.contents:
            yield paths if paths.names else images

    def image(self, source: Source, index: int, lasting: bool = False) -> Image[Content]:
        """Any source, read. One that cannot be has its error for content."""
        wrapped = source if isinstance(source, Image) else None
        array = wrapped.content if wrapped else source
        if not is_on_device(array):
            read = to_image(source, index, self._max_bytes)
            return _failed(read) if isinstance(read, Result) else read
        named = to_image(replace(wrapped, content=b"") if wrapped else b"", index)
        if isinstance(named, Result):
            return _failed(named)
        try:
            return Image(self._device_pixels(array, lasting), named.id, named.options)
        except DetectError as error:
            return Image(error, named.id)

    def _as_it_is(self, source: Any, index: int) -> Image[Content] | None:
        """A dense CuPy image, with no call to CUDA: each would queue behind other threads'."""
        image = source if type(source) is Image else Image(source)
        array, options = image.content, image.options
        if not (
            type(array) is sys.modules["cupy"].ndarray
            and array.dtype.char == "B"
            and array.shape[2:] == (3,)
            and array.size
            and array.flags.c_contiguous
            and array.data.device_id == self._gpu
            and (options is None or type(options) is Options)
        ):
            return None
        try:
            options = options and options.checked()
        except DetectError:
            return None
        height, width, _ = array.shape
        pixels = DevicePixels(array, array.data.ptr, width, height, 3 * width)
        return Image(pixels, str(image.id) or str(index), options)

    def _device_pixels(self, given: Any, lasting: bool) -> DevicePixels:
        """Waits until whatever is writing the array has finished."""
        if self._gpu is None:
            raise invalid("the array is on a GPU, and this Detector runs on the CPU")
        import cupy

        with cupy.cuda.Device(self._gpu):
            foreign = hasattr(given, "__dlpack__") and not isinstance(given, cupy.ndarray)
            try:
                array = cupy.from_dlpack(given) if foreign else cupy.asarray(given)
            except Exception as error:  # each library refuses in its own way
                raise invalid(f"cannot use this {type(given).__name__}: {error}") from error
            if array.dtype != "uint8" or array.shape[2:] != (3,) or not array.size:
                raise invalid(
                    f"a device array of {array.dtype} shaped {array.shape} is not an image; "
                    "pass uint8 shaped (height, width, 3) in RGB order"
                )
            if (card := array.device.id) != self._gpu:
                raise invalid(f"the array is on GPU {card}, and this Detector on GPU {self._gpu}")
            if not (lasting and array.strides[1:] == (3, 1) and 0 < array.strides[0] < 2**31):
                array = array.copy(order="C")
            cupy.cuda.get_current_stream().synchronize()
        height, width, _ = array.shape
        return DevicePixels(array, array.data.ptr, width, height, array.strides[0])


def add(images: Images, image: Image[Content]) -> int:
    """Gives the bytes that it counts for."""
    if isinstance(image.options, Options):
        images.options[len(images)] = image.options
    images.contents.append(content := image.content)
    images.ids.append(image.id)
    images.all_files &= isinstance(content, bytes | memoryview)
    if isinstance(content, DevicePixels):
        return content.height * content.width * 3 // _DEVICE_SHARE
    return 0 if isinstance(content, DetectError) else size_of(content)


def _failed(result: Result) -> Image[Content]:
    assert result.error is not None
    return Image(result.error, result.id)


def is_on_device(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] not in _ON_HOST
    return hasattr(value, "__cuda_array_interface__")


def _can_stay(view: memoryview, lasting: bool) -> bool:
    constant = view.readonly and memoryview(view.obj).readonly
    return (lasting or constant) and view.contiguous and view.nbytes == len(view)
