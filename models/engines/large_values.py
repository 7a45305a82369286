"""The values that pass fp16's range, which the import notes in the network's metadata.

The manifest of such a bundle says fp32, and ONNX Runtime runs all of it so. The fused engine keeps
only these values in fp32.
"""

from collections.abc import Mapping
from dataclasses import replace

import msgspec
import onnx

from ssdserve.errors import SetupError
from ssdserve.models.bundle import Bundle

# Half of fp16's largest number: room for pictures that drive the network harder than those tried.
LARGEST_HALF = 32752.0
_KEY = "ssdserve.large_values"


def with_large_values(bundle: Bundle, peaks: Mapping[str, float]) -> Bundle:
    """`peaks` are the largest magnitudes that were seen, by the name of the value."""
    large = {name: min(peak, 3e38) for name, peak in peaks.items() if peak > LARGEST_HALF}
    model = onnx.load_model_from_string(bundle.network)
    model.metadata_props.add(key=_KEY, value=msgspec.json.encode(large).decode())
    manifest = msgspec.structs.replace(bundle.manifest, precision="fp32")
    return replace(bundle, manifest=manifest, network=model.SerializeToString())


def large_values_of(bundle: Bundle) -> dict[str, float]:
    if bundle.manifest.precision != "fp32":
        return {}
    metadata = {e.key: e.value for e in onnx.load_model_from_string(bundle.network).metadata_props}
    try:
        return msgspec.json.decode(metadata.get(_KEY, "{}"), type=dict[str, float])
    except msgspec.DecodeError as error:
        raise SetupError(f"{bundle.manifest.name} has a damaged {_KEY}: {error}") from error
