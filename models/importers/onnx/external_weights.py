"""Takes in the weights that an ONNX file keeps in other files."""

from pathlib import Path

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ssdserve.errors import SetupError
from ssdserve.models.bundle.check import messages_in


def load_external_weights(path: Path, model: onnx.ModelProto) -> None:
    """ONNX's own loader refuses links, which are all that Hugging Face's cache holds."""
    files: dict[str, list[tuple[onnx.TensorProto, ExternalDataInfo]]] = {}
    try:
        for part in messages_in(model):
            if isinstance(part, onnx.TensorProto) and uses_external_data(part):
                place = ExternalDataInfo(part)
                files.setdefault(place.location, []).append((part, place))
        for location, tensors in files.items():
            data = _read(path, location, [place for _, place in tensors])
            for tensor, place in tensors:
                start = place.offset or 0
                tensor.raw_data = data[start : start + (place.length or len(data))]
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the weights that {path} keeps beside it: {error}") from error


def _read(model: Path, location: str, places: list[ExternalDataInfo]) -> bytes:
    """A model must not copy some other file of the user's into its bundle.

    So it may name only a file in its own folder, and a link that leads out of there must lead to
    a file that is just as long as its weights.
    """
    if Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"{location!r} is outside its folder")
    # Where only the model is a link, its weights are beside the file that it leads to.
    folder = model.parent if (model.parent / location).exists() else model.resolve().parent
    if not (file := folder / location).is_file():
        raise ValueError(f"there is no file {location!r}")
    size = file.stat().st_size
    needed = max((place.offset or 0) + (place.length or 0) for place in places)
    if size < needed:
        raise ValueError(f"{location!r} is cut short: it has {size} bytes of {needed}")
    stated = all(place.length for place in places)
    inside = any(map(file.resolve().is_relative_to, (folder.resolve(), model.resolve().parent)))
    if not (inside or (stated and size == needed)):
        raise ValueError(f"{location!r} is a link to a file that is not as long as its weights")
    if sum(place.length or size for place in places) > 4 * size:
        raise ValueError(f"its tensors take {location!r} several times over")
    return file.read_bytes()
