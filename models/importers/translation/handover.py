"""Hands a translated graph on, to have its heads found."""

from dataclasses import replace

from ssdserve.models.importers.heads import find_heads
from ssdserve.models.importers.settings import HEAD_FLAGS, ImportSettings
from ssdserve.models.importers.source import Source, SourceNetwork
from ssdserve.schema.model_spec import ResizeSpec


def to_source(network: SourceNetwork, settings: ImportSettings) -> Source:
    """A file with its own decoder takes no flags about its heads, and by default stretches."""
    if network.anchors is not None and network.boxes:
        settings.refuse("the file tells that itself", *HEAD_FLAGS)
        network = replace(network, resize=network.resize or ResizeSpec())
    return find_heads(network, settings)
