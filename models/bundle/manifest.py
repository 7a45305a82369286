"""A bundle's `manifest.json`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from ssdserve import __version__
from ssdserve.errors import SetupError
from ssdserve.schema.model_spec import Defaults, HeadSpec, InputSpec, Spec

FORMAT_VERSION = 3
INT8_FORMAT = 3  # the first that has it

Name = Annotated[str, Meta(min_length=1)]


class ClassLabel(Spec, frozen=True):
    id: Annotated[int, Meta(ge=0, lt=2**31)]  # the source model's own class id
    label: Name


class Manifest(Spec, frozen=True):
    format_version: int
    name: Name
    input: InputSpec
    head: HeadSpec
    # One a score column. None, for the background or a placeholder, is never reported.
    classes: Annotated[tuple[ClassLabel | None, ...], Meta(max_length=2**16)]
    defaults: Defaults = Defaults()
    precision: Literal["fp16", "fp32", "int8"] = "fp16"  # on the GPU


def format_for(head: HeadSpec) -> int:
    """The oldest format that holds such a model, so that older releases open all that they can."""
    return 3 if head.coding == "queries" else 2


class _Versioned(msgspec.Struct):
    """The one field that every format keeps."""

    format_version: Annotated[int, Meta(ge=1)]


def decode_manifest(data: bytes) -> Manifest:
    try:
        text = data.decode("utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > FORMAT_VERSION:
            raise SetupError(
                f"it is in bundle format {version}, and ssdserve {__version__} reads formats up to "
                f"{FORMAT_VERSION}. Upgrade ssdserve, or import the model again with this release."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except UnicodeDecodeError as error:
        raise SetupError("the manifest is not UTF-8 text; save it as UTF-8") from error
    except msgspec.DecodeError as error:
        raise SetupError(f"the manifest is not valid: {error}") from error
    if not any(manifest.classes):
        raise SetupError("the manifest names no class")
    if (calibration := manifest.head.calibration) and len(calibration.curves) != len(
        manifest.classes
    ):
        raise SetupError("the manifest's head.calibration needs a curve, or null, for each class")
    if blur := manifest.input.blur:
        for sigma, window in zip(blur.sigma, blur.window, strict=True):
            if not (window % 2 if window else sigma):
                raise SetupError(
                    "the manifest's input.blur needs a sigma or an odd window on each axis"
                )
    return manifest
