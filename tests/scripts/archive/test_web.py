"""http:// sources, against servers on loopback."""

import shutil
import sys
import threading
from pathlib import Path

import pytest

from ssdserve.scripts.archive import remote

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
    assert table(url := f"{ranged_site}/{path.name}") == [{"id": f"{url}::a.jpg", **one[1]}]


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
    assert "ssdserve[cloud]" in detect(f"{scheme}://127.0.0.1/a.jpg", status=1).stderr


def test_a_server_opens_no_url_and_no_path(one, publisher, tiny_server):
    from ssdserve import Client

    url = publisher.publish("a.jpg", one[0]).url
    with Client(tiny_server) as client:
        results = client.detect([url.encode(), bytes(Path("in/a.jpg").resolve())])
    assert ([each.error.code for each in results], publisher.asked) == (["not_an_image"] * 2, [])
