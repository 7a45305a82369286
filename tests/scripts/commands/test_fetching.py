"""Downloads, against a local HTTP server."""

import io
import subprocess
import sys

import pytest

from ssdserve import SetupError
from ssdserve.models.catalogue import fetching
from ssdserve.models.catalogue.fetching import Download, Member, Wheel, answers_within, fetch
from ssdserve.system import progress
from tests.scripts.commands.publisher import sha256, zipped
from tests.server.rig import wait_until

DATA = bytes(range(256)) * 2048


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_file_is_fetched_once_and_again_if_spoilt(publisher, cache):
    file = publisher.publish("model.onnx", DATA)
    assert fetch(file) == fetch(file) == cache / "downloads/model.onnx"
    assert publisher.asked == ["/model.onnx"]
    fetch(file).write_bytes(b"spoilt")
    assert fetch(file).read_bytes() == DATA


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other conventions")
def test_the_cache_is_in_the_usual_place(monkeypatch, tmp_path):
    monkeypatch.delenv("SSDSERVE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert fetching.cache_folder() == tmp_path / "ssdserve"


def test_a_terminal_shows_progress(publisher, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    fetch(publisher.publish("model.onnx", DATA))
    assert "100%" in terminal.getvalue()


def test_failures_are_retried(publisher, monkeypatch):
    monkeypatch.setattr(fetching, "RETRIES", 2)
    publisher.faults["/model.onnx"] = ["busy", "cut"]
    assert fetch(publisher.publish("model.onnx", DATA)).read_bytes() == DATA
    assert len(publisher.asked) == 3


@pytest.mark.parametrize(
    ("fault", "cause"), [("cut", "IncompleteRead"), ("busy", "503"), (b"<html>", "checksum")]
)
def test_a_failure_leaves_nothing_and_says_what_to_put_where(publisher, cache, fault, cause):
    file = publisher.publish("model.onnx", DATA)
    publisher.faults["/model.onnx"] = [fault]
    with pytest.raises(SetupError, match=cause) as caught:
        fetch(file)
    assert file.url in str(caught.value)
    assert files_in(cache) == []

    place = str(caught.value).rpartition("put it at ")[2]
    (cache / place).write_bytes(DATA)
    assert (str(fetch(file)), len(publisher.asked)) == (place, 1)


def test_a_killed_download_leaves_nothing_that_looks_whole(publisher, cache):
    file = publisher.publish("model.onnx", DATA)
    publisher.faults["/model.onnx"] = ["stall"]
    code = f"from ssdserve.models.catalogue.fetching import *; fetch({file!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        assert publisher.stalled.wait(120)
        wait_until(lambda: any(path.is_file() for path in cache.rglob("*")))
        process.kill()
    assert not list(cache.rglob("model.onnx"))
    assert fetch(file).read_bytes() == DATA


def test_the_proxy_settings_are_used(publisher):
    url = "http://publisher.invalid/model.onnx"
    publisher.files[url] = DATA
    assert fetch(Download(url, sha256(DATA)[:8])).read_bytes() == DATA


def test_an_archive_cannot_write_outside_its_folder(publisher, tmp_path):
    members = {"../../escaped": b"1", f"{tmp_path}/absolute": b"2", "unasked": b"3"}
    archive = publisher.publish("model.zip", zipped(members))
    for name in list(members)[:2]:
        fetch(Member(archive, name, sha256(members[name])))
    assert files_in(tmp_path) == [
        f"cache/downloads/{name}" for name in ("absolute", "escaped", "model.zip")
    ]


@pytest.mark.parametrize(("name", "cause"), [("absent", "no item"), ("a", "checksum")])
def test_a_wrong_member_is_refused(publisher, cache, name, cause):
    archive = publisher.publish("model.zip", zipped({"a": b"1"}))
    with pytest.raises(SetupError, match=cause):
        fetch(Member(archive, name, sha256(b"2")))
    assert files_in(cache) == ["downloads/model.zip"]


def test_a_wheel_comes_from_pips_index_whatever_this_machine_is(publisher):
    name = "faces-1.0-cp39-cp39-manylinux_2_28_s390x.whl"
    wheel = zipped(
        {
            "faces/model.tflite": DATA,
            "faces-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: faces\nVersion: 1.0\n",
            "faces-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\n",
        }
    )
    publisher.publish(name, wheel)
    publisher.publish("simple/faces/", f'<a href="/{name}">{name}</a>'.encode())
    with pytest.raises(SetupError, match=f"(?s)another checksum.*pip download.*{name}"):
        fetch(Wheel(name, sha256(b"another")))
    member = Member(Wheel(name, sha256(wheel)), "faces/model.tflite", sha256(DATA))
    assert fetch(member).read_bytes() == DATA


def test_a_cache_that_cannot_be_written_is_named(publisher, cache):
    cache.write_text("a file")
    with pytest.raises(SetupError, match="SSDSERVE_CACHE_DIR"):
        fetch(publisher.publish("model.onnx", DATA))


def test_a_silent_publisher_is_not_waited_for(publisher):
    url = publisher.publish("model.onnx", DATA).url
    assert answers_within(url, 60)
    assert not answers_within(f"{url}.absent", 60)
    publisher.faults["/model.onnx"] = ["silent"]
    assert not answers_within(url, 0.2)
