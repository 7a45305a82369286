"""Tar and zip files and lists of names, against the same photos as loose files."""

import io
import os
import random
import shutil
import subprocess
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

from ssdserve.scripts.archive import block_file, reading, tar
from ssdserve.scripts.data.photos import LeftOut

NAMES = ["in/a.jpg", "in/é 猫.png", f"in/{'deep/' * 25}b.jpg", f"in/z/{'long' * 40}.jpg"]


pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def loose(photo, table, tmp_path):
    for seed, name in enumerate(NAMES):
        photo(name, seed)
    (tmp_path / "in/a.json").write_text("{}")
    (tmp_path / "in/._a.jpg").write_text("")
    return {row.pop("id"): row for row in table("in")}


def photos_in(name):
    reader = reading.Reader(LeftOut(), 1 << 20)
    return list(reader.photos([str(name)]))


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_gives_what_its_files_do(loose, table, detect, kind):
    name = Path(shutil.make_archive("all", kind, ".", "in")).name
    assert {row.pop("id"): row for row in table(name)} == {
        f"{name}::{id}": row for id, row in loose.items()
    }
    assert f"1 without a photo's suffix, such as {name}::in/a.json" in detect(name).stderr


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.parametrize("flag", ["--format=gnu", "--format=pax", "--format=ustar"])
def test_gnu_tars_formats_links_and_sparse_files(loose, table, detect, flag):
    if flag.endswith("ustar"):
        shutil.rmtree("in/z")  # its name does not fit
        del loose[NAMES[-1]]
    else:
        Path("in/link.jpg").symlink_to("x" * 200)
        Path("in/holes.jpg").touch()
        os.truncate("in/holes.jpg", 1 << 20)
    sparse = [] if flag.endswith("ustar") else ["--sparse"]
    subprocess.run(["tar", "cf", "all.tar", flag, *sparse, "./in"], check=True)
    assert {row.pop("id").removeprefix("all.tar::./"): row for row in table("all.tar")} == loose
    assert ("2 links or sparse" in detect("all.tar").stderr) == bool(sparse)


@pytest.mark.parametrize("seed", range(20))
def test_the_walk_agrees_with_tarfile(seed, monkeypatch):
    rng, file = random.Random(seed), io.BytesIO()
    monkeypatch.setattr(block_file, "BLOCK_BYTES", rng.choice([3000, 4096, 1 << 20]))
    letters, longest = rng.choice([("abé猫 =\n\udcff", 300), ("ab =", 103), ("abé\udcff", 9)])
    with tarfile.open(fileobj=file, mode="w", format=1 + seed % 2) as archive:
        for _ in range(rng.choice([0, 5, 40, 200])):
            member = tarfile.TarInfo("".join(rng.choices(letters, k=rng.randrange(1, longest))))
            member.size, member.mtime = rng.choice([0, 1, 511, 512, 513, 9000]), rng.random()
            archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))
    data = file.getvalue()
    with tarfile.open(fileobj=io.BytesIO(data)) as archive, ThreadPoolExecutor(2) as threads:
        wanted = [(each.name, archive.extractfile(each).read()) for each in archive]
        joined = block_file.BlockFile(lambda a, b: (data * 2)[a:b], 2 * len(data), threads)
        found = [
            (name, bytes(joined.view(at, size)))
            for name, at, size in tar.members(joined, joined.view)
        ]
    assert found == wanted * 2


@pytest.mark.parametrize("kind", ["tar", "gztar", "zip"])
def test_a_cut_or_damaged_archive_never_passes_for_a_smaller_one(photo, tmp_path, kind):
    for seed in range(3):
        photo(f"in/{seed}.jpg", seed)
    path = Path(shutil.make_archive(tmp_path / "all", kind, tmp_path, "in"))
    data, rng = path.read_bytes(), random.Random(0)
    for trial in range(60):
        at = rng.randrange(len(data.rstrip(b"\0"))) & (-512 if trial % 3 == 0 else -1)
        flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
        path.write_bytes(data[:at] if trial % 2 else flipped)
        contents = [content for _, content in photos_in(path)]
        failed = [each for each in contents if isinstance(each, Exception)]
        # Damage can move a header's digits, which its checksum, a plain sum, does not notice.
        codes = [each.code for each in failed]
        assert codes[-1:] in ([], ["unreadable_file"]), failed
        assert set(codes) <= {"unreadable_file", "too_large"}, failed
        if trial % 2 or kind != "zip":  # a zip's list of names has no checksum
            assert failed or (len(contents) == 3 and not trial % 2), trial


def test_members_reach_a_detector_uncopied_and_outlast_later_reads(tmp_path):
    contents = [random.Random(seed).randbytes(400) for seed in range(200)]
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for number, data in enumerate(contents):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    photos = reading.Reader(LeftOut(), 1000).photos([str(tmp_path / "a.tar")] * 2)
    held = [content for _, content in islice(photos, 0, None, 25)]
    assert held == contents[::25] * 2


def test_a_member_past_the_limit_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big.jpg", bytes(2 << 20))
        archive.writestr("small.jpg", b"x")
    (_, big), (_, small) = photos_in(tmp_path / "a.zip")
    assert (big.code, small) == ("too_large", b"x")


def test_a_list_on_standard_input_as_windows_saves_it(loose, table, detect):
    shutil.make_archive("all", "tar", ".", "in/a.jpg")
    text = f"{NAMES[1]}\r\n\r\n all.tar \r\nabsent.jpg"
    rows = table("-", input=text.encode("utf-8-sig"), status=1)
    assert [(row["id"], "error" in row) for row in rows] == [
        (NAMES[1], False),
        ("all.tar::in/a.jpg", False),
        ("absent.jpg", True),
    ]
    assert "UTF-8" in detect("-", input=text.encode("utf-16"), status=1).stderr
    assert "no photo in the list" in detect("-", input="", status=1).stderr
