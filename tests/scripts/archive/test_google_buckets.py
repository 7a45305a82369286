"""gs:// sources, against an emulator on loopback."""

import importlib.util
import json
import logging
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from ssdserve.scripts.archive import remote
from tests.support.material import ROOT

emulator = pytest.importorskip("gcp_storage_emulator.server")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs")


@pytest.fixture
def port(monkeypatch, no_telemetry_or_metadata_lookups):
    """Where gcsfs will call, without credentials."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    # The checkout's proto/ would hide Google's package of that name.
    monkeypatch.setattr(sys, "path", [each for each in sys.path if Path(each).resolve() != ROOT])
    monkeypatch.delitem(sys.modules, "proto", raising=False)
    import fsspec
    from gcsfs.core import GCSFileSystem  # its subclass would also call a gRPC service

    system = GCSFileSystem(token="anon", skip_instance_cache=True)
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme: system)
    remote._file_system.cache_clear()
    yield port
    remote._file_system.cache_clear()


def test_a_prefix_and_an_archive_give_what_the_files_do(port, photo, table, small_blocks):
    names = [photo(name, seed) and name for seed, name in enumerate(["in/a.jpg", "in/é 猫/b.png"])]
    shutil.make_archive("all", "tar", ".", "in")
    loose = table("in")
    with emulator.create_server("127.0.0.1", port, in_memory=True, default_bucket="photos"):
        for name in (*names, "all.tar"):
            remote.file_system("gs://").pipe_file(f"photos/{name}", Path(name).read_bytes())
        for source, prefix in ("in/", ""), ("all.tar", "all.tar::"):
            wanted = [row | {"id": f"gs://photos/{prefix}{row['id']}"} for row in loose]
            assert table(f"gs://photos/{source}") == wanted
        [absent] = table("gs://photos/absent.jpg", status=1)
    assert absent["error"]["code"] == "unreadable_file"


def test_pages_are_followed_and_a_missing_credential_is_named(port, detect, caplog):
    class Handler(BaseHTTPRequestHandler):
        """Lists two pages, and lets nobody read."""

        def do_GET(self):
            status, reply = 401, {"error": {"code": 401, "message": "Anonymous caller"}}
            if "pageToken=next" in self.path:
                status, reply = 200, {"items": [{"name": "b.jpg"}]}
            elif "/b/photos/o?" in self.path:
                status, reply = 200, {"items": [{"name": "a.jpg"}], "nextPageToken": "next"}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        said = [detect(f"gs://{name}", status=1).output for name in ("photos", "private/")]
        server.shutdown()
    assert [each.count("GOOGLE_APPLICATION_CREDENTIALS") for each in said] == [2, 1]
    assert not any(record.exc_info for record in caplog.records)


def test_the_warnings_of_gcsfs_are_shown(port, caplog):
    remote.file_system("gs://photos")
    logging.getLogger("gcsfs").warning("set GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false")
    assert "HNS_SUPPORT" in caplog.text
