"""Tar and zip files and lists of names, against the same photos as loose files."""

import bz2
import gzip
import io
import os
import random
import shutil
import struct
import subprocess
import tarfile
import threading
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest

from ssdserve.scripts.archive import detecting, reading
from ssdserve.scripts.archive.formats import stored_file, tar_file
from ssdserve.scripts.data.photos import LeftOut
from tests.support.material import shared

NAMES = ["in/a.jpg", "in/é 猫.png", f"in/{'deep/' * 25}b.jpg", f"in/z/{'long' * 40}.jpg"]
LISTED_HERE = "ssdserve.scripts.archive.formats.archive.MOST_LISTED_HERE"

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def loose(photo, table, tmp_path):
    for seed, name in enumerate(NAMES):
        photo(name, seed)
    (tmp_path / "in/a.json").write_text("{}")
    (tmp_path / "in/._a.jpg").write_text("")
    return {row.pop("id"): row for row in table("in")}


def photos_in(name):
    groups = reading.PhotoReader(LeftOut(), 1 << 20, 8).groups([str(name)])
    return [photo for group in groups for photo in zip(group.ids, group.read(), strict=True)]


def members_of(name):
    """Each one's bytes, or its error's message. The archive's own error has the name ""."""
    return {
        id.partition("::")[2]: each.message if isinstance(each, Exception) else bytes(each)
        for id, each in photos_in(name)
    }


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_an_archive_gives_what_its_files_do(loose, table, detect, kind):
    name = Path(shutil.make_archive("all", kind, ".", "in")).name
    assert {row.pop("id"): row for row in table(name)} == {
        f"{name}::{id}": row for id, row in loose.items()
    }
    assert f"1 without a photo's suffix, such as {name}::in/a.json" in detect(name).stderr


@needs("tar")
@pytest.mark.parametrize("flag", ["--format=gnu", "--format=pax", "--format=ustar"])
def test_gnu_tars_formats_links_and_sparse_files(loose, table, detect, flag):
    if flag.endswith("ustar"):
        shutil.rmtree("in/z")  # its name does not fit
        del loose[NAMES[-1]]
    else:
        Path("in/link.jpg").symlink_to("x" * 200)
        with Path("in/holes.bin").open("wb") as file:  # with more holes than a header has room for
            for step in range(30):
                file.seek(step << 16)
                file.write(b"x")
        os.truncate("in/a.jpg", 1 << 19)
    sparse = [] if flag.endswith("ustar") else ["--sparse"]
    subprocess.run(["tar", "cf", "all.tar", flag, *sparse, "./in"], check=True)
    assert {row.pop("id").removeprefix("all.tar::./"): row for row in table("all.tar")} == loose
    assert ("1 links in archives" in detect("all.tar").stderr) == bool(sparse)


@needs("tar")
@pytest.mark.parametrize("seed", range(12))
def test_a_tar_holds_what_extracting_it_leaves(seed, tmp_path, monkeypatch):
    """Two that are joined, with hard links, and with names that come again in other spellings."""
    if seed < 4:
        monkeypatch.setattr(LISTED_HERE, 0)
    rng, parts, names = random.Random(seed), [], []
    stems = ["a", "é猫 =\n\udcff", "long" * 40, *map(str, range(9))]
    for _ in range(2):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=1 + seed % 2) as archive:
            for _ in range(rng.choice([1, 5, 40])):
                name = f"{rng.choice(['', 'x/'])}{rng.choice(stems)}.jpg"
                member = tarfile.TarInfo(rng.choice(["", "./"]) + name)
                if (others := sorted(set(names) - {name})) and rng.random() < 0.3:
                    member.type, member.linkname = tarfile.LNKTYPE, rng.choice(others)
                else:
                    member.size = rng.choice([0, 1, 511, 512, 513, 9000])
                archive.addfile(member, io.BytesIO(rng.randbytes(member.size)))
                names.append(name)
        parts.append(gzip.compress(file.getvalue()) if seed % 3 else file.getvalue())
    (path := tmp_path / "a.tar").write_bytes(b"".join(parts))
    (out := tmp_path / "out").mkdir()
    subprocess.run(["tar", "xif", path, "-C", out], check=True)
    wanted = {str(each.relative_to(out)): each.read_bytes() for each in out.rglob("*.jpg")}
    found = [(name.removeprefix("./"), data) for name, data in members_of(path).items()]
    assert sorted(found) == sorted(wanted.items())


@pytest.mark.parametrize("method", [0, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_each_method_of_zip_and_a_size_that_is_understated(tmp_path, method):
    rng, path = random.Random(method), tmp_path / "a.zip"
    members = {f"{size}.jpg": rng.randbytes(size) * 3 for size in (0, 1, 700, 5000)}
    data = bytearray(zipped({**members, "bomb.jpg": bytes(24 << 20 if method else 99)}, method))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 50)
    path.write_bytes(data)
    tracemalloc.start()
    found = members_of(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "damaged" in found.pop("bomb.jpg") and peak < 16 << 20
    assert found == members


@needs("zip")
@needs("unzip")
def test_zip_names_are_as_unzip_lists_them(tmp_path):
    for name in ("café.jpg", "写真.jpg"):
        (tmp_path / name).write_bytes(b"x")
    settings = {"cwd": tmp_path, "env": os.environ | {"LC_ALL": "C.UTF-8"}}
    subprocess.check_call(["zip", "-q", "a.zip", "café.jpg", "写真.jpg"], **settings)
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:  # as WinZip writes another script
        member, name = zipfile.ZipInfo("__.jpg"), "ねこ.jpg".encode()
        member.extra = struct.pack("<HHBI", 0x7075, 5 + len(name), 1, zlib.crc32(b"__.jpg")) + name
        archive.writestr(member, b"x")
    for name, wanted in ("a.zip", ["café.jpg", "写真.jpg"]), ("b.zip", ["ねこ.jpg"]):
        listed = subprocess.check_output(["unzip", "-Z1", name], **settings).decode().split()
        assert list(members_of(tmp_path / name)) == listed == wanted


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_odd_members_of_a_zip_cost_no_other(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        for name in ("a.jpg", "", "9.jpg", "93.jpg", "locked.jpg"):
            archive.writestr(zipfile.ZipInfo(name or "x"), b"old")
        _, nameless, deflate64, zstandard, locked = archive.infolist()
        nameless.filename, locked.flag_bits = "", 1
        deflate64.compress_type, zstandard.compress_type = 9, 93
        archive.writestr("a.jpg", b"new")
    found = members_of(path)
    assert (found.pop("a.jpg"), len(found)) == (b"new", 3)
    for name, cause in ("9", "Deflate64"), ("93", "Zstandard"), ("locked", "encrypted"):
        assert cause in found[f"{name}.jpg"]


@pytest.mark.parametrize(
    ("name", "command", "cause"),
    [
        pytest.param(
            "a.tar.zst", "tar c a.jpg | zstd > a.tar.zst", "Zstandard", marks=needs("zstd")
        ),
        pytest.param("a.tar", "tar c a.jpg | zstd > a.tar", "Zstandard", marks=needs("zstd")),
        pytest.param("a.zip", "zip -qs 64k a.zip a.jpg", "split", marks=needs("zip")),
        pytest.param("a.z01", "zip -qs 64k a.zip a.jpg", "split", marks=needs("zip")),
        pytest.param(
            "a.zip",
            "zip -q b.zip a.jpg; head -c 90000 b.zip > a.zip",
            "cut short",
            marks=needs("zip"),
        ),
        pytest.param(
            "a.tgz", "tar cz a.jpg | head -c 90000 > a.tgz", "cut short", marks=needs("tar")
        ),
        pytest.param(
            "a.tar", "tar c a.jpg | head -c 90000 > a.tar", "cut short", marks=needs("tar")
        ),
        ("a.tar", "cp a.jpg a.tar", "not a tar file"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, name, command, cause):
    (tmp_path / "a.jpg").write_bytes(random.Random(0).randbytes(100_000))
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert {cause in message for message in members_of(tmp_path / name).values()} == {True}


def test_a_child_lists_as_this_process_does_and_its_death_may_pass(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    sparse = shared("odd-files/archives/sparse.tar")
    Path("cut.tgz").write_bytes(gzip.compress(sparse.read_bytes())[:-999])
    wanted = members_of(sparse), members_of("cut.tgz")
    monkeypatch.setattr(LISTED_HERE, 0)
    assert (members_of(sparse), members_of("cut.tgz")) == wanted
    monkeypatch.setattr(tar_file, "_LISTER", "import os; os.kill(os.getpid(), 9)")
    [(_, error)] = photos_in(sparse)
    assert error.retryable and "status -9" in error.message


def test_a_tar_header_cannot_fill_the_memory(tmp_path):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.XHDTYPE, 1 << 32
    (tmp_path / "a.tbz2").write_bytes(bz2.compress(header.tobuf() + bytes(9999)))
    assert "too long" in members_of(tmp_path / "a.tbz2")[""]


def test_archives_that_a_release_misread(table):
    def rows(name):
        found = table(shared("odd-files/archives") / name)
        return {row["id"].partition("::")[2]: row for row in found}

    assert {Path(name).name for name in rows("names.zip")} == {"café.jpg", "写真.jpg"}
    assert "s/z.jpg" in rows("sparse.tar") and len(rows("empty_name.zip")) == 4
    updated = rows("updated.tar")
    assert (len(updated), updated["t/a.jpg"]["width"], "t/link.jpg" in updated) == (3, 320, True)
    assert "cut short" in members_of(shared("odd-files/archives/cut.zip"))[""]


@pytest.mark.parametrize("kind", ["zip", "gztar", "files"])
def test_large_photos_after_many_small_ones_are_not_all_held(tmp_path, monkeypatch, kind):
    (folder := tmp_path / "in").mkdir()
    for number, size in enumerate([1] * 300 + [10_000] * 12):
        (folder / f"{number:03}.jpg").write_bytes(bytes(size))
    names = sorted(map(str, folder.iterdir()))
    if kind != "files":
        names = [shutil.make_archive(tmp_path / "all", kind, folder)]
    held, peaks, lock = [], [], threading.Lock()
    full, wait = threading.Event(), detecting.wait

    def work(group):
        """Holds its photos until the next group has to wait."""
        with lock:
            held.append(size := sum(map(len, group.read())))
            peaks.append(sum(held))
        assert size < 10_000 or full.wait(60)
        with lock:
            held.remove(size)

    monkeypatch.setattr(detecting, "wait", lambda *a, **k: (full.set(), wait(*a, **k)))
    groups = reading.PhotoReader(LeftOut(), 1 << 20, 128).groups(names)
    done = detecting.each_done(groups, work, 400, 25_000)
    assert sum(len(group.ids) for group, _ in done) == 312
    assert max(peaks) <= 25_000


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


@pytest.mark.parametrize("seed", range(5))
def test_files_of_any_sizes_come_in_order_and_in_bounded_groups(tmp_path, seed):
    rng, wanted = random.Random(seed), {}
    for number in range(300):
        size = rng.choice([1, 1, 1, 200, 900, 2999, 3000, 7000, 0, None][: 2 * seed + 2])
        wanted[name := f"{tmp_path}/{number}.jpg"] = None
        if size is not None:
            wanted[name] = rng.randbytes(size)
            Path(name).write_bytes(wanted[name])
    groups = reading.PhotoReader(LeftOut(), 1 << 20, 32).groups(wanted)
    found = [(id, each, g.size) for g in groups for id, each in zip(g.ids, g.read(), strict=True)]
    assert [id for id, _, _ in found] == list(wanted)
    for id, content, group_size in found:
        assert (None if isinstance(content, Exception) else content) == wanted[id]
        assert group_size < stored_file.BLOCK_BYTES + 7000


def test_members_outlast_later_reads(tmp_path):
    contents = [random.Random(seed).randbytes(400) for seed in range(200)]
    (tmp_path / "a.zip").write_bytes(zipped({f"{n}.jpg": data for n, data in enumerate(contents)}))
    groups = reading.PhotoReader(LeftOut(), 1000, 1).groups([str(tmp_path / "a.zip")])
    held = [read[0] for n, group in enumerate(groups) if (read := group.read()) and n % 25 == 0]
    assert held == contents[::25] and stored_file._free_buffers


def test_a_member_past_the_limit_is_not_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("big.jpg", bytes(2 << 20))
        archive.writestr("small.jpg", b"x")
    (_, small), (_, big) = photos_in(tmp_path / "a.zip")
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
