"""Models, photos and JPEG test files that are not part of the repository."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = Path(os.environ.get("SSDSERVE_TEST_DATA", ROOT.parent / "shared"))


def shared(relative):
    """The path of a file or folder of test material; skips the test where there is none."""
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"needs {relative} under SSDSERVE_TEST_DATA", allow_module_level=True)
    return path


def photos(count=None):
    """The first COCO photos by name."""
    return sorted(shared("coco/images").glob("*.jpg"))[:count]
