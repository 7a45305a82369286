"""Reads callers' options: from any protocol's bytes, or from flat names and values, as in an HTTP
query or form and in Open Inference parameters."""

import marshal
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ssdserve.calls.batching import ImageBatch
from ssdserve.errors import DetectError, ErrorCode, bare, invalid
from ssdserve.limits import MIB, MOST_OPTIONS_BYTES
from ssdserve.options import NO_OPTIONS, Options, number
from ssdserve.server.system.sized_cache import SizedCache

Value = Any  # text to be read, or as JSON or protobuf typed it

_AMOUNT = number(0, sys.float_info.max, "a number, 0 or more")
_CACHE_BYTES = 8 * MIB
_ENTRY_BYTES, _BYTES_A_SENT_BYTE = 1024, 12  # about what parsed options take in memory


class OptionsCache:
    """Options are slow to check, and callers repeat them."""

    def __init__(self, parse: Callable[[bytes], Options]) -> None:
        self._parse = parse
        self._known: SizedCache[bytes, Options] = SizedCache(_CACHE_BYTES)

    def read(self, shared: bytes, own: Mapping[int, bytes], images: ImageBatch) -> Options:
        """Gives the request's options. `own` has those of single images, by index, which are put
        into `images`. An image whose own options are wrong fails alone."""
        if not own and (known := self._known.get(shared)):
            return known
        different = set(own.values())
        if (size := len(shared) + sum(map(len, different))) > MOST_OPTIONS_BYTES:
            message = f"the request's options take {size:,} bytes; the limit is "
            raise DetectError(ErrorCode.TOO_LARGE, f"{message}{MOST_OPTIONS_BYTES:,}")
        options = self._options(shared)
        outcomes: dict[bytes, Options | DetectError] = {}
        for sent in different:
            try:
                outcomes[sent] = self._options(sent)
            except DetectError as error:
                outcomes[sent] = bare(error)
        for index, sent in own.items():
            if isinstance(outcome := outcomes[sent], Options):
                images.options[index] = outcome
            else:
                images.contents[index], images.all_files = outcome, False
        return options

    def _options(self, sent: bytes) -> Options:
        return self._known.get(sent) or self._known.keep(
            sent, self._parse(sent), _ENTRY_BYTES + _BYTES_A_SENT_BYTE * len(sent)
        )


_known_parameters = OptionsCache(lambda sent: Options.of(marshal.loads(sent), text=True))


def options_of(
    parameters: dict[str, Value],
    own: Mapping[int, dict[str, Value]] | None = None,
    images: ImageBatch | None = None,
) -> Options:
    """As `OptionsCache.read`, for names and values."""
    if not (parameters or own):
        return NO_OPTIONS
    sent = {index: _as_bytes(each) for index, each in (own or {}).items()}
    return _known_parameters.read(_as_bytes(parameters), sent, images or ImageBatch())


def _as_bytes(parameters: dict[str, Value]) -> bytes:
    try:
        return marshal.dumps(parameters, 2)  # in later formats, equal values may differ in bytes
    except ValueError:
        raise invalid("the options are nested too deeply") from None


def amount_of(name: str, value: Value) -> float:
    """A parameter that is not an option, such as a timeout."""
    return _AMOUNT.read(name, value, text=isinstance(value, str))
