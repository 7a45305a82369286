"""`detect --out`: whatever stops it, the same command ends with the uninterrupted result."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import pytest

from ssdserve import Client, DetectError, Detector, ErrorCode
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.archive.detecting import Query
from ssdserve.scripts.archive.formats import stored_file
from ssdserve.scripts.archive.id_set import IdSet
from ssdserve.scripts.archive.journal import Journal
from ssdserve.system import progress
from tests.scripts.archive.test_pictures import files
from tests.support.results import batch_of
from tests.support.tiny_model import tiny_bundle

SOURCES = "0.tar", "in", "1.zip", "2.tar"
JOURNAL = Path("out.jsonl.partial/journal")


@pytest.fixture
def whole(photo, detect, tmp_path):
    """The output of an uninterrupted run over SOURCES."""
    for seed in range(40):
        photo(f"in/{seed}.jpg", seed, (64, 48))
    for name, kind in ("0", "tar"), ("1", "zip"), ("2", "tar"):
        shutil.make_archive(name, kind, "in")
    detect(*SOURCES, "--out", "whole.jsonl")
    return Path("whole.jsonl").read_bytes()


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def answers_changed(change):
    """`change` gets each batch of results, and may alter it."""
    real = Query.results

    def results(*arguments):
        change(batch := real(*arguments))
        return batch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Query, "results", results)
        yield


def outage_in(source):
    def change(batch):
        if any(id.startswith(source) for id in batch.ids):
            raise DetectError(ErrorCode.UNAVAILABLE, "the server has gone")

    return answers_changed(change)


def refuse(*ids):
    def change(batch):
        busy = DetectError(ErrorCode.OVERLOADED, "busy")
        batch.errors = batch.errors | {n: busy for n, id in enumerate(batch.ids) if id in ids}

    return answers_changed(change)


def test_it_writes_what_json_prints(whole, detect):
    assert detect(*SOURCES, "--json").stdout_bytes == whole
    assert (whole.count(b"\n"), list(Path().glob("*.partial"))) == (160, [])


KILLED_COMMAND = """
import os, sys
from ssdserve.scripts.archive.journal import Journal
from ssdserve.scripts.main import main

room, append = int(sys.argv.pop(1)), Journal._append

def append_until_killed(journal, record):
    global room
    append(journal, record)
    if (room := room - len(record)) < 0:  # the record is left torn
        os.truncate(journal.path, journal.path.stat().st_size + room)
        os.kill(os.getpid(), 9)

Journal._append = append_until_killed
main()
"""


@pytest.mark.parametrize("seed", range(int(os.environ.get("SSDSERVE_TEST_KILL_SEEDS", 2))))
def test_kills_at_random_bytes_of_the_journal(whole, detect, tiny_server, seed):
    rng, pictures = random.Random(seed), ["--crops", "crops", "--redact", "safe"] * (seed % 2)
    out = Path(f"out.{['parquet', 'jsonl', 'csv', 'json'][seed % 4]}")
    read = pytest.importorskip("pyarrow.parquet").read_table if seed % 4 == 0 else Path.read_bytes

    def outcome():
        table = read(out)
        out.unlink()
        return table, files(".")

    arguments = [*SOURCES, "--out", out, "--max-detections", "2", "--tiles", "1x1", *pictures]
    detect(*arguments)
    wanted = outcome()
    for folder in pictures[1::2]:
        shutil.rmtree(folder)
    for _ in range(3):
        command = [sys.executable, "-P", "-c", KILLED_COMMAND, str(rng.randrange(2000, 5000))]
        assert subprocess.call([*command, "detect", "--server", tiny_server, *arguments]) == -9
    assert "going on after" in detect(*arguments).stderr
    assert outcome() == wanted


def test_a_full_disk_at_any_byte(whole, detect):
    sizes = sorted(random.Random(0).sample(range(1, len(whole) // 2), 8))
    for size in [*sizes, len(whole) - 1]:  # the last is room for the journal, but not the output
        with disk_full_at(size):
            outcome = detect(*SOURCES, "--out", "out.jsonl", status=1)
        assert "cannot write out.jsonl" in outcome.stderr and not Path("out.jsonl").exists()
    assert "going on after 160 photos" in detect(*SOURCES, "--out", "out.jsonl").stderr
    assert Path("out.jsonl").read_bytes() == whole


def test_after_an_outage_finished_archives_are_not_opened_again(whole, detect, monkeypatch):
    with outage_in("1.zip"):
        assert "same command goes on" in detect(*SOURCES, "--out", "out.jsonl", status=1).stderr
    opened, real = [], stored_file.opened
    monkeypatch.setattr(
        stored_file, "opened", lambda *given: opened.append(given[0]) or real(*given)
    )
    assert "going on after 80 photos" in detect(*SOURCES, "--out", "out.jsonl").stderr
    assert (sorted(opened), Path("out.jsonl").read_bytes()) == (["1.zip", "2.tar"], whole)


def test_a_resumed_job_remembers_what_it_left_out(photo, detect):
    photo("in/a.jpg"), photo("last.jpg"), Path("in/notes.txt").touch()
    shutil.make_archive("0", "tar", "in")
    sources = "0.tar", "in", "in/a.jpg", "last.jpg"
    wanted = detect(*sources, "--out", "whole.jsonl").stderr.splitlines()[:-1]
    with outage_in("last"):
        detect(*sources, "--out", "out.jsonl", status=1)
    said = detect(*sources, "--out", "out.jsonl").stderr.splitlines()[1:-1]
    assert said[0] == "left out 3:"
    assert [line.split(",")[0] for line in said] == [line.split(",")[0] for line in wanted]


@pytest.mark.parametrize("name", ["0.tar", "0.zip"])
def test_photos_added_to_a_finished_archive_are_found(photo, detect, table, name):
    def append(path):
        if name.endswith("zip"):
            with zipfile.ZipFile(name, "a") as archive:
                archive.write(path, path.name)
        else:  # whose size stays the same, since it is padded to 10 kB
            with tarfile.open(name, "a") as archive:
                archive.add(path, path.name)

    append(photo("a.png", size=(12, 9)))
    os.utime(name, (0, 0))
    with outage_in("last"):
        detect(name, photo("last.jpg").name, "--out", "out.jsonl", status=1)
    append(photo("b.png", size=(12, 9)))
    ids = [row["id"] for row in table(name, "last.jpg", out="out.jsonl")]
    assert ids == [f"{name}::a.png", f"{name}::b.png", "last.jpg"]


def test_a_detectors_passing_failure_gets_a_second_try(photo, table, monkeypatch):
    wanted, real = table(photo("a.jpg")), Client.submit
    faults = [DetectError(ErrorCode.OUT_OF_MEMORY, "full")]
    monkeypatch.setattr(
        Client, "submit", lambda self, images, *_: real(self, [faults.pop()] if faults else images)
    )
    assert (table(photo("a.jpg"), out="out.jsonl"), faults) == (wanted, [])


def test_a_failure_that_may_pass_is_never_recorded(whole, detect):
    with refuse("0.tar::./0.jpg", "in/5.jpg", "1.zip::9.jpg"):
        assert "3 photos failed" in detect(*SOURCES, "--out", "again.jsonl", status=1).stderr
    assert "going on after 157" in detect(*SOURCES, "--out", "again.jsonl").stderr
    assert sorted(Path("again.jsonl").read_bytes().splitlines()) == sorted(whole.splitlines())


def test_a_photo_that_was_put_off_is_found_again_in_a_damaged_archive(photo, table, detect):
    photo("in/a.jpg"), photo("in/b.jpg", 1)
    path = Path(shutil.make_archive("cut", "tar", "in"))
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-10])
    with refuse("cut.tar::./a.jpg"):
        detect("cut.tar", "--out", "out.jsonl", status=1)
    ids = [row["id"] for row in table("cut.tar", out="out.jsonl", status=1)]
    assert sorted(ids) == ["cut.tar", "cut.tar::./a.jpg", "cut.tar::./b.jpg"]


def test_another_job_is_refused_unless_forced(whole, detect, run, tmp_path):
    save_bundle(tiny_bundle(seed=1), tmp_path / "retrained")
    with outage_in("in/"):
        detect(*SOURCES, "--out", "out.jsonl", status=1)
    progress_made = JOURNAL.read_bytes()
    for flags, cause in [
        (["--min-score", 0.9], 'options: {} then, {"min_score": 0.9} now'),
        (["in/0.jpg"], "sources"),
        (["--crops", "crops"], "folders for pictures"),
    ]:
        assert cause in detect(*SOURCES, "--out", "out.jsonl", *flags, status=1).stderr
    other = "detect", *SOURCES, "--out", "out.jsonl", "--model", "retrained", "--use-gpu", "no"
    assert "model version" in run(*other, status=1).stderr
    with Journal(JOURNAL.parent):
        assert "another run" in detect(*SOURCES, "--out", "out.jsonl", "--force", status=1).stderr
    assert JOURNAL.read_bytes() == progress_made

    detect("in/0.jpg", "--out", "out.jsonl", "--force")
    assert json.loads(Path("out.jsonl").read_text())["id"] == "in/0.jpg"
    assert "exists already" in detect("in/0.jpg", "--out", "out.jsonl", status=1).stderr
    with outage_in("in/"):
        detect(*SOURCES, "--out", "whole.jsonl", "--force", status=1)
    assert Path("whole.jsonl").read_bytes() == whole
    assert "going on after 40" in detect(*SOURCES, "--out", "whole.jsonl", "--force").stderr


def test_a_model_that_changes_on_the_server_stops_the_job(whole, detect):
    def change(batch):
        if "in/0.jpg" in batch.ids:
            batch.models = [("tiny", "newer")] * len(batch)

    with answers_changed(change):
        assert "no longer version" in detect(*SOURCES, "--out", "out.jsonl", status=1).stderr
    detect(*SOURCES, "--out", "out.jsonl")
    assert Path("out.jsonl").read_bytes() == whole


def test_a_job_keeps_to_its_version_and_notices_if_that_is_overwritten(run, photo, monkeypatch):
    for version in (1, 2):
        save_bundle(tiny_bundle(seed=version), Path(f"models/tiny/{version}"))
    command = "detect", photo("a.jpg"), "--model", "models", "--use-gpu", "no", "--out"
    real, asked = Detector.list_models, []

    def list_models(detector, later):
        """At first, the server has only version 1."""
        info = real(detector)
        asked.append(info)
        old, new = sorted(info.models, key=lambda model: model.version)
        return replace(info, models=later(old, new) if len(asked) > 1 else (old,))

    monkeypatch.setattr(Detector, "list_models", lambda self: list_models(self, lambda *both: both))
    run(*command, "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["model_version"] == "1"
    asked.clear()
    overwritten = partialmethod(list_models, lambda old, new: (replace(old, digest=new.digest),))
    monkeypatch.setattr(Detector, "list_models", overwritten)
    assert "no longer version 1" in run(*command, "again.jsonl", status=1).stderr


def test_a_photo_that_is_named_twice_has_one_row(table, detect, photo):
    photo("in/a.jpg")
    assert [row["id"] for row in table("in", "in/a.jpg", out="out.jsonl")] == ["in/a.jpg"]
    assert "1 repeats of an id" in detect("in", "in", "--out", "out.csv").stderr


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("--out a.xlsx", 2, ".parquet, .jsonl, .csv, .json"),
        ("--out s3://bucket/a.csv", 2, "not a URL"),
        ("--out a.csv --json", 2, "NAME.jsonl"),
        ("--force", 2, "need --out"),
        ("unmounted --out a.csv", 1, "unmounted does not exist"),
        ("--out a.csv --labels unicorn", 1, "cat, dog, bird"),
    ],
)
def test_a_wrong_command_leaves_nothing(detect, photo, flags, status, cause):
    assert cause in detect(photo("a.jpg"), *flags.split(), status=status).stderr
    assert [path.name for path in Path().iterdir()] == ["a.jpg"]


def test_a_missing_extra_is_named(detect, photo, monkeypatch):
    monkeypatch.delitem(sys.modules, "ssdserve.scripts.output.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "'.[parquet]'" in detect(photo("a.jpg"), "--out", "a.parquet", status=1).stderr


@pytest.mark.parametrize("flags", [[], ["--out", "out.jsonl"]])
@pytest.mark.usefixtures("small_blocks")
def test_a_long_run_shows_progress_and_keeps_no_result(detect, monkeypatch, flags):
    def results(query, ids, _):
        if "0.jpg" in ids:
            tracemalloc.reset_peak()  # opening a Client takes a large block for a moment
        batch = batch_of(version=query.model().version).take([0] * len(ids))
        batch.ids, batch.ballast = ids, bytes(4000 * len(ids))
        return batch

    monkeypatch.setattr(Query, "results", results)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    names = "".join(f"{index}.jpg\n" for index in range(2500))
    detect("-", input="a.jpg")  # loads the modules
    tracemalloc.start()
    outcome = detect("-", *flags, input=names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6_000_000  # the results come to 10 MB
    assert "100% of 2,500 photos" in outcome.stderr and "0:00:00 left" in outcome.stderr


def test_the_set_of_ids_is_a_set():
    rng, ours, theirs = random.Random(0), IdSet(), set()
    for id in (f"{rng.randrange(30_000)}\udcff" for _ in range(50_000)):
        assert (id in ours, ours.add(id)) == (id in theirs, id not in theirs)
        theirs.add(id)


@pytest.mark.parametrize(
    ("sources", "listed"),
    [
        ("in", ""),
        ("./in/", ""),
        ("{}/in", ""),
        ("in/a:1.jpg in/b", ""),
        ("in.tar", ""),
        ("-", "in/a:1.jpg\nin/b/c.png"),
    ],
)
def test_supervision_loads_the_coco_file_from_the_photos_folder(
    table, detect, photo, tmp_path, sources, listed
):
    supervision = pytest.importorskip("supervision")
    photo("in/a:1.jpg"), photo("in/b/c.png", 1)
    shutil.make_archive("in", "tar", "in")
    detect(*sources.format(tmp_path).split(), "--out", "out.json", input=listed)
    dataset = supervision.DetectionDataset.from_coco("in", "out.json")
    for (_, pixels, found), row in zip(dataset, table("in"), strict=True):
        assert pixels.shape == (120, 160, 3)
        labels = [each["label"] for each in row["detections"]]
        assert [dataset.classes[n] for n in found.class_id] == labels
        assert abs(found.xyxy - [each["box"] for each in row["detections"]]).max() < 0.01


def test_coco_names_start_at_the_folder_that_was_named(detect, photo):
    photo("in/2024/a.jpg")
    detect("in", "--out", "out.json")
    [image] = json.loads(Path("out.json").read_text())["images"]
    assert (image["file_name"], image["source"]) == ("2024/a.jpg", "in/2024/a.jpg")
