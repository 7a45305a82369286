"""Tells the kind of a model file by its content, and hands it to that kind's reader."""

from pathlib import Path

from ssdserve.errors import SetupError
from ssdserve.models.importers.settings import ImportSettings
from ssdserve.models.importers.source import Source
from ssdserve.models.importers.tflite_model import read_tflite_model


def read_source(path: Path, settings: ImportSettings) -> Source:
    data = path.read_bytes()
    if data[4:8] == b"TFL3":
        return read_tflite_model(data, settings)
    raise SetupError(f"{path} is not a TFLite file")
