import json
from collections import deque
from pathlib import Path

import pytest

from ssdserve.scripts.archive import remote
from ssdserve.scripts.archive.formats import stored_file
from tests.scripts.commands.conftest import cache, detect, photo, publisher, run  # noqa: F401


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 3)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0.01)


@pytest.fixture(autouse=True)
def no_telemetry_or_metadata_lookups(monkeypatch):
    for name in ("AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY"):
        monkeypatch.setenv(name, "true")


@pytest.fixture
def small_blocks(monkeypatch):
    """So that an archive takes many reads."""
    monkeypatch.setattr(stored_file, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(stored_file, "RANGE_BYTES", 2000)
    monkeypatch.setattr(stored_file, "_free_buffers", deque())


@pytest.fixture
def table(detect):  # noqa: F811
    """The rows that `detect --json` prints, or that it writes to `out`."""

    def table(*arguments, out=None, **more):
        outcome = detect(*arguments, *(["--out", out] if out else ["--json"]), **more)
        text = Path(out).read_text() if out else outcome.stdout
        return [json.loads(line) for line in text.splitlines()]

    return table
