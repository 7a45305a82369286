import pytest

from ssdserve import Client
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.local_server import local_server
from tests.server.protocols import scene

CPU = ("--use-gpu", "no", "--workers", "1")


@pytest.fixture(scope="session")
def http_packages():
    for package in ("aiohttp", "multipart"):
        pytest.importorskip(package)


@pytest.fixture(scope="session")
def two_models(http_packages, tiny_model, tmp_path_factory):
    """Two models and low limits, behind two front ends that share both ports."""
    odd = tmp_path_factory.mktemp("odd") / "odd"
    save_bundle(scene.odd_bundle(), odd)
    with local_server(
        *CPU,
        *("--model", tiny_model, "--model", odd, "--default-model", "tiny", "--frontends", "2"),
        *("--http-port", "0", "--metrics-port", "0"),
        *("--max-request-images", scene.MOST_IMAGES, "--max-request-bytes", scene.MOST_BYTES),
    ) as running:
        yield running


@pytest.fixture(scope="session")
def locked_server(http_packages, tiny_model):
    """Wants a token, and has one front end with a small queue."""
    tokens = tiny_model.parent / "tokens.txt"
    tokens.write_text(scene.TOKEN)
    with local_server(
        *CPU,
        *("--model", tiny_model, "--token-file", tokens, "--frontends", "1"),
        *("--read-timeout", "100"),
        *("--http-port", "0", "--metrics-port", "0", "--max-queued-bytes", scene.QUEUE_BYTES),
    ) as running:
        yield running


@pytest.fixture(scope="session")
def url(two_models):
    return f"http://{two_models.http_address}"


@pytest.fixture(scope="session")
def client(two_models):
    """Our own API, whose answers the other protocols must repeat."""
    with Client(two_models.address) as connected:
        yield connected
