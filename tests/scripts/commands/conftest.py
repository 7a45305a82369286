import os

import numpy as np
import PIL.Image
import pytest
from click.testing import CliRunner

from ssdserve.models.catalogue import fetching
from ssdserve.scripts.main import main
from tests.scripts.commands.publisher import Publisher


@pytest.fixture(autouse=True)
def publisher(monkeypatch):
    """Also the proxy and the package index of every test here, so that none reaches further."""
    site = Publisher()
    for name in list(os.environ):
        if name.startswith("PIP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "http_proxy": site.url,
        "https_proxy": site.url,
        "no_proxy": "127.0.0.1,localhost",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": f"{site.url}/simple",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fetching, "RETRIES", 0)  # each costs a second or more
    yield site
    site.stop()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SSDSERVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs `ssdserve` in this process, from an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0, input=None):
        outcome = CliRunner().invoke(main, list(map(str, arguments)), input, catch_exceptions=False)
        assert outcome.exit_code == status, outcome.output
        return outcome

    return run


@pytest.fixture
def photo(tmp_path):
    """Saves a picture of coloured patches, in which the tiny model finds something."""

    def photo(name, seed=0, size=(160, 120), **settings):
        patches = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        picture = PIL.Image.fromarray(patches).resize(size, PIL.Image.Resampling.NEAREST)
        picture.save(path, **settings)
        return path

    return photo


@pytest.fixture
def detect(run, tiny_server):
    return lambda *arguments, **more: run("detect", "--server", tiny_server, *arguments, **more)
