"""s3:// sources, against SeaweedFS's S3 server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import pytest

from ssdserve.scripts.archive import remote

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`")

KEY, SECRET = "reader", "a-secret"
NAMES = ["in/a.jpg", "in/deep/é 猫+%41.png", "in/z?[1].jpg"]


def stores_a_file(system):
    try:
        system.makedirs("photos", exist_ok=True)
        system.pipe_file("photos/first", bytes(9999))
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": KEY, "credentials": keys, "actions": ["Admin", "Read", "List", "Write"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    with ExitStack() as probes:
        ports = {
            name: probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for part in parts
            for name in (f"{part}.port", f"{part}.port.grpc")
        }
    command = "weed server -s3 -dir=. -ip=127.0.0.1 -master.telemetry=false -s3.config=keys.json"
    command += " -s3.port.iceberg=0 -volume.minFreeSpace=0 -volume.max=100"
    command += " -master.volumeSizeLimitMB=16 -master.peers=none"
    command = [*command.split(), *(f"-{name}={port}" for name, port in ports.items())]
    with (
        patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"),
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            while socket.socket().connect_ex(("127.0.0.1", ports["s3.port"])):
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            url = f"http://127.0.0.1:{ports['s3.port']}"
            system = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url)
            while not stores_a_file(system):  # it listens before it has a volume to write to
                assert server.poll() is None, (folder / "log").read_text()
                time.sleep(0.1)
            yield url
        finally:
            server.kill()
            for port in ports.values():
                for left in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    left.unlink()


@pytest.fixture(autouse=True)
def settings(endpoint, monkeypatch, no_telemetry_or_metadata_lookups):
    """Sets variables of the environment, which the next command reads afresh."""

    def settings(**values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)
        remote._file_system.cache_clear()
        s3fs.S3FileSystem.clear_instance_cache()

    for name in {n for n in os.environ if n.startswith("AWS_")} - {"AWS_EC2_METADATA_DISABLED"}:
        monkeypatch.delenv(name)
    settings(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
    )
    yield settings
    settings()


@pytest.fixture
def upload(request, settings):
    """Puts files of the working folder under a prefix of this test's own, and gives its URL."""
    system, top = s3fs.S3FileSystem(), f"s3://photos/{request.node.name}"

    def upload(*names):
        for name in names:
            key = f"{request.node.name}/{name}"
            system.call_s3("put_object", Bucket="photos", Key=key, Body=Path(name).read_bytes())
        return top

    return upload


@pytest.fixture
def loose(photo, table):
    for seed, name in enumerate(NAMES):
        photo(name, seed)
    return {row.pop("id"): row for row in table("in")}


def test_a_prefix_a_pattern_and_archives_give_what_the_files_do(loose, table, upload, small_blocks):
    archives = [Path(shutil.make_archive("all", kind, ".", "in")).name for kind in ("tar", "zip")]
    Path("in/notes.txt").write_text("notes")
    Path("input.jpg").write_text("its name only starts like the folder's")
    top = upload(*NAMES, *archives, "in/notes.txt", "input.jpg")

    def found(source):
        return {row.pop("id").removeprefix(f"{top}/"): row for row in table(f"{top}/{source}")}

    assert found("in/") == found("in") == loose
    assert found(NAMES[1]) == {NAMES[1]: loose[NAMES[1]]}
    assert found("all.*") == {f"{each}::{id}": loose[id] for each in archives for id in loose}


def test_a_listing_goes_on_past_its_first_page(loose, table, upload, monkeypatch):
    top, real = upload(*NAMES), s3fs.S3FileSystem._call_s3
    pages = []

    def call(self, method, *arguments, **request):
        if method == "list_objects_v2":
            pages.append(request := request | {"MaxKeys": 1})
        return real(self, method, *arguments, **request)

    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(call))
    assert (len(table(f"{top}/")), len(pages) >= 3) == (3, True)


def test_bad_objects_fail_alone(loose, table, detect, upload):
    Path("empty.jpg").touch()
    top = upload("in/a.jpg", "empty.jpg")
    names = [f"{top}/{name}" for name in ("absent.jpg", "absent.tar", "empty.jpg", "in/a.jpg")]
    assert [row.get("error", {}).get("code") for row in table(*names, out="o.jsonl", status=1)] == [
        "unreadable_file",
        "unreadable_file",
        "empty_image",
        None,
    ]
    assert "does not exist" in detect("s3://no-such-bucket/photos/", status=1).stderr
    assert "nothing matches" in detect(f"{top}/*.zip", status=1).stderr


def test_a_missing_credential_is_named(loose, detect, upload, settings, monkeypatch):
    top = upload("in/a.jpg")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    settings()
    for source in (f"{top}/", f"{top}/in/a.jpg"):
        assert "set AWS_ACCESS_KEY_ID" in detect(source, status=1).stderr


def test_a_credential_that_stops_working_is_not_the_photos_fault(
    loose, table, detect, upload, settings
):
    sources = "in/a.jpg", f"{upload(*NAMES)}/{NAMES[1]}"
    settings(AWS_SECRET_ACCESS_KEY="expired")
    said = detect(*sources, "--out", "out.jsonl", status=1).stderr
    assert "AWS_ACCESS_KEY_ID" in said and "same command goes on" in said
    settings(AWS_SECRET_ACCESS_KEY=SECRET)
    rows = table(*sources, out="out.jsonl")
    assert rows == [{"id": sources[n], **loose[NAMES[n]]} for n in (0, 1)]
