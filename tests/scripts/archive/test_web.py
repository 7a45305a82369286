"""http:// sources, against servers on loopback."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ssdserve.scripts.archive import reading, remote
from ssdserve.scripts.archive.formats import stored_file
from ssdserve.scripts.sources.urls import public_name

pytest.importorskip("fsspec")


@pytest.fixture(autouse=True)
def new_sessions():
    remote._file_system.cache_clear()


@pytest.fixture
def one(photo, table):
    """A photo's bytes, and its row without the id."""
    [row] = table(path := photo("in/a.jpg"))
    del row["id"]
    return path.read_bytes(), row


@pytest.fixture
def ranged_site(tmp_path):
    """aiohttp's file server, which honours ranges."""
    import asyncio

    from aiohttp import web

    application = web.Application()
    application.router.add_static("/", tmp_path)
    loop, runner = asyncio.new_event_loop(), web.AppRunner(application, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.run_until_complete(runner.cleanup())
    loop.close()


@pytest.fixture
def signer():
    """Answers only the exact targets in `replies`, with bytes or with a redirect to a string."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = server.replies.get(self.path)
            self.send_response({bytes: 200, str: 302}.get(type(reply), server.refusal))
            if isinstance(reply, str):
                self.send_header("Location", reply.encode().decode("latin-1"))
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.replies = f"http://127.0.0.1:{server.server_port}", {}
        server.refusal = 403
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_passing_fault_is_tried_again_and_a_missing_photo_recorded(one, table, publisher):
    data, row = one
    urls = [publisher.publish(name, data).url for name in ("busy.jpg", "cut.jpg", "get?id=7")]
    publisher.faults.update({"/busy.jpg": ["busy", "busy"], "/cut.jpg": ["cut"]})
    *good, absent = table(*urls, f"{publisher.url}/absent.jpg", out="out.jsonl", status=1)
    assert good == [{"id": url, **row} for url in urls]
    assert (absent["error"]["code"], publisher.asked.count("/absent.jpg")) == ("unreadable_file", 1)


def test_a_lasting_fault_leaves_the_job_unfinished(one, table, detect, publisher):
    urls = [publisher.publish(f"{name}.jpg", one[0]).url for name in "abc"]
    publisher.faults.update({"/b.jpg": ["busy"] * 3, "/c.jpg": ["busy"] * 99})
    assert "2 photos failed" in detect(*urls, "--out", "out.jsonl", status=1).stderr
    assert not Path("out.jsonl").exists()
    rows = table(*urls, "--record-all-failures", out="out.jsonl", status=1)
    assert [row.get("error", {}).get("code") for row in rows] == [None, None, "unavailable"]
    assert publisher.asked.count("/a.jpg") == 1


def test_photos_are_fetched_in_parallel(one, table, publisher):
    """No answer comes until all eight have been asked for."""
    urls = [publisher.publish(f"{number}.jpg", one[0]).url for number in range(8)]
    together, serve = threading.Barrier(len(urls), timeout=60), publisher.finish_request
    publisher.finish_request = lambda *request: (together.wait(), serve(*request))
    assert [row["id"] for row in table(*urls)] == urls


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.usefixtures("small_blocks")
def test_an_archive_with_and_without_ranges(one, table, publisher, ranged_site, monkeypatch, kind):
    path = Path(shutil.make_archive("all", kind, "in", "a.jpg"))
    whole = publisher.publish(path.name, path.read_bytes()).url
    assert table(whole) == [{"id": f"{whole}::a.jpg", **one[1]}]
    monkeypatch.delattr(remote, "download")
    for room in 1 << 30, 0:  # for a copy of a tar
        monkeypatch.setattr(stored_file, "MOST_COPIED_BYTES", room)
        assert table(url := f"{ranged_site}/{path.name}") == [{"id": f"{url}::a.jpg", **one[1]}]


def test_a_large_photo_is_fetched_whole(one, table, ranged_site, monkeypatch):
    monkeypatch.setattr(reading, "_SMALL_BYTES", len(one[0]) // 2)
    assert table(url := f"{ranged_site}/in/a.jpg") == [{"id": url, **one[1]}]


def test_a_url_is_sent_as_it_is_spelt_also_after_a_redirect(one, table, signer):
    exact = "/a%2Fb%7e%41/../c.jpg?x=%2b%3D%2F&y=a+b~"
    signer.replies = {exact: one[0], "/%C3%A9%20100%25.jpg": one[0]}
    signer.replies |= {"/moved.jpg": signer.url + exact, "/old.jpg": "/é 100%.jpg"}
    names = exact, "/é 100%.jpg", "/moved.jpg", "/old.jpg"
    assert table(*(signer.url + name for name in names)) == [
        {"id": signer.url + name, **one[1]} for name in names
    ]


@pytest.mark.parametrize("refusal", [400, 403, 410])
def test_an_expired_signature_is_not_recorded_and_a_new_one_goes_on(
    one, table, detect, signer, refusal
):
    archive = Path(shutil.make_archive("all", "tar", "in", "a.jpg")).read_bytes()
    files = {"/a.jpg": one[0], "/b.jpg": one[0], "/c.tar": archive}
    old, new = ([f"{name}?Expires={n}&Signature=hunter{n}" for name in files] for n in (1, 2))
    signer.refusal, signer.replies = refusal, {old[0]: one[0]}
    flags = "--out", "out.jsonl", "--draw", "out"
    said = detect(*(signer.url + each for each in old), *flags, status=1).output
    assert "2 photos failed" in said and "expired" in said
    assert b"hunter" not in Path("out.jsonl.partial/journal").read_bytes()
    signer.replies = dict(zip(new[1:], list(files.values())[1:], strict=True))
    said += detect(*(signer.url + each for each in new), *flags).output
    written = Path("out.jsonl").read_text()
    ids = [json.loads(line)["id"].removeprefix(signer.url) for line in written.splitlines()]
    assert ids == ["/a.jpg", "/b.jpg", "/c.tar::a.jpg"]
    assert "hunter" not in f"{said}{written}{list(Path().rglob('*'))}"


def test_a_plain_url_that_is_forbidden_is_recorded(table, signer):
    [row] = table(f"{signer.url}/a.jpg", out="out.jsonl", status=1)
    assert row["error"]["code"] == "unreadable_file"


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        (
            "versionId=3&X-Amz-Date=1&X-Amz-Security-Token=hunter2&X-Amz-Signature=hunter2",
            "?versionId=3",
        ),
        ("X-Goog-Credential=me&X-Goog-Expires=9&x-goog-signature=hunter2", ""),
        ("AWSAccessKeyId=me&Expires=9&Signature=hunter2&x-amz-security-token=hunter2", ""),
        ("w=9&Policy=p&Signature=hunter2&Key-Pair-Id=k", "?w=9"),
        ("sv=1&sp=r&st=1&se=2&spr=https&sr=b&skoid=1&sktid=1&ske=1&sig=hunter2&size=9", "?size=9"),
        (
            "id=7&key=photos/a.jpg&s=200&design=x&expires=1",
            "?id=7&key=photos/a.jpg&s=200&design=x&expires=1",
        ),
    ],
)
def test_a_signature_leaves_no_trace_in_an_id(query, kept):
    assert public_name(f"https://me:hunter2@host/get?{query}") == f"https://host/get{kept}"


@pytest.mark.parametrize("name", ["token", "access_token", "apiKey", "pwd", "__token__", "hm", "s"])
def test_other_secrets_are_hidden_but_still_tell_photos_apart(name):
    first, second = (public_name(f"https://host/get?{name}={n * 4}hunter2hunter2") for n in "ab")
    assert first != second and "hunter2" not in first + second and public_name(first) == first


def test_a_password_reaches_no_output(one, detect, publisher):
    url = publisher.publish("a.jpg", one[0]).url.replace("//", "//me:hunter2@")
    outcome = detect(url, url.replace("a.jpg", "absent.jpg"), "--draw", "out", status=1)
    assert f"{publisher.url}/a.jpg  (160×120)" in outcome.stdout
    assert "hunter2" not in f"{outcome.output}{list(Path().rglob('*'))}"


@pytest.mark.parametrize(
    ("scheme", "module"), [("s3", "s3fs"), ("gs", "gcsfs"), ("http", "fsspec")]
)
def test_a_missing_extra_is_named(detect, monkeypatch, scheme, module):
    from fsspec.registry import _registry

    monkeypatch.delitem(_registry, scheme, raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    assert "'.[cloud]'" in detect(f"{scheme}://127.0.0.1/a.jpg", status=1).stderr


def test_a_server_opens_no_url_and_no_path(one, publisher, tiny_server):
    from ssdserve import Client

    url = publisher.publish("a.jpg", one[0]).url
    with Client(tiny_server) as client:
        results = client.detect([url.encode(), bytes(Path("in/a.jpg").resolve())])
    assert ([each.error.code for each in results], publisher.asked) == (["not_an_image"] * 2, [])
