"""A bundle's `manifest.json`."""

from typing import Literal

from ssdserve.specs import Defaults, HeadSpec, InputSpec, Spec

FORMAT_VERSION = 1


class ClassLabel(Spec, frozen=True):
    id: int  # the source model's own class id
    label: str


class Manifest(Spec, frozen=True):
    format_version: int
    name: str
    input: InputSpec
    head: HeadSpec
    # One a score column. None, for the background or a placeholder, is never reported.
    classes: tuple[ClassLabel | None, ...]
    defaults: Defaults = Defaults()
    precision: Literal["fp16", "fp32"] = "fp16"  # on the GPU
