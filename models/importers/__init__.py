"""Importers: each kind of model file becomes the same kind of bundle."""

from ssdserve.models.importers.conversion import Conversion, convert, import_model
from ssdserve.models.importers.settings import ImportSettings

__all__ = ["Conversion", "ImportSettings", "convert", "import_model"]
