"""`detect --out`: whatever stops it, the same command ends with the uninterrupted result."""

import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ssdserve import Client, DetectError, ErrorCode, ResultBatch
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.archive import block_file
from ssdserve.scripts.archive.id_set import IdSet
from ssdserve.scripts.archive.journal import Journal
from ssdserve.system import progress
from tests.scripts.archive.test_pictures import files
from tests.support.results import result_of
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
    """`change` gets each of the server's results, with its place."""
    real = Client.detect_iter

    def detect_iter(*arguments, **options):
        return (change(*pair) for pair in enumerate(real(*arguments, **options)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Client, "detect_iter", detect_iter)
        yield


def outage_at(last):
    def change(place, result):
        if place == last:
            raise DetectError(ErrorCode.UNAVAILABLE, "the server has gone")
        return result

    return answers_changed(change)


def refuse(*places):
    busy = ResultBatch.failed([""], DetectError(ErrorCode.OVERLOADED, "busy"))[0]
    return answers_changed(lambda place, result: busy if place in places else result)


def test_it_writes_what_json_prints(whole, detect):
    assert detect(*SOURCES, "--json").stdout_bytes == whole
    assert (whole.count(b"\n"), list(Path().glob("*.partial"))) == (160, [])


@pytest.mark.parametrize("seed", range(int(os.environ.get("SSDSERVE_TEST_KILL_SEEDS", 2))))
def test_kills_at_random_moments(whole, detect, tiny_server, seed):
    rng, pictures = random.Random(seed), ["--crops", "crops", "--redact", "safe"] * (seed % 2)
    out = Path(f"out.{['parquet', 'jsonl', 'csv', 'json'][seed % 4]}")
    journal = Path(f"{out}.partial/journal")
    read = pytest.importorskip("pyarrow.parquet").read_table if seed % 4 == 0 else Path.read_bytes

    def outcome():
        table = read(out)
        out.unlink()
        return table, files(".")

    def size():
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in journal.parent.iterdir())
        return 0

    arguments = [*SOURCES, "--out", out, "--max-detections", "2", *pictures]
    detect(*arguments)
    wanted, kills = outcome(), 0
    for folder in pictures[1::2]:
        shutil.rmtree(folder)
    command = [sys.executable, "-m", "ssdserve", "detect", "--server", tiny_server, *arguments]
    while not out.exists():
        enough = size() + rng.randrange(1, 9000)
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and size() < enough:
                time.sleep(0.001)
            time.sleep(rng.uniform(0, 0.005))
            process.kill()
        assert process.returncode in (0, -9)
        kills += process.returncode != 0
    # A kill just after the output is in place leaves the journal behind.
    shutil.rmtree(journal.parent, ignore_errors=True)
    assert (kills > 0, outcome()) == (True, wanted)


def test_a_full_disk_at_any_byte(whole, detect):
    sizes = sorted(random.Random(0).sample(range(1, len(whole) // 2), 8))
    for size in [*sizes, len(whole) - 1]:  # the last is room for the journal alone
        with disk_full_at(size):
            outcome = detect(*SOURCES, "--out", "out.jsonl", status=1)
        assert "cannot write out.jsonl" in outcome.stderr and not Path("out.jsonl").exists()
    assert "going on after 160 photos" in detect(*SOURCES, "--out", "out.jsonl").stderr
    assert Path("out.jsonl").read_bytes() == whole


def test_after_an_outage_finished_archives_are_not_opened_again(whole, detect, monkeypatch):
    with outage_at(100):
        assert "same command goes on" in detect(*SOURCES, "--out", "out.jsonl", status=1).stderr
    opened, real = [], block_file.opened
    monkeypatch.setattr(
        block_file, "opened", lambda *given: opened.append(given[0]) or real(*given)
    )
    assert "going on after 100 photos" in detect(*SOURCES, "--out", "out.jsonl").stderr
    assert (opened, Path("out.jsonl").read_bytes()) == (["1.zip", "2.tar"], whole)


def test_a_retryable_failure_is_tried_again_and_never_recorded(whole, detect):
    with refuse(5, 90):  # second tries come at place 0
        detect(*SOURCES, "--out", "out.jsonl")
    assert Path("out.jsonl").read_bytes() == whole
    with refuse(0, 5, 90):
        assert "3 photos failed" in detect(*SOURCES, "--out", "again.jsonl", status=1).stderr
    assert "going on after 157" in detect(*SOURCES, "--out", "again.jsonl").stderr
    assert sorted(Path("again.jsonl").read_bytes().splitlines()) == sorted(whole.splitlines())


def test_a_photo_that_was_put_off_is_found_again_in_a_damaged_archive(photo, table, detect):
    photo("in/a.jpg"), photo("in/b.jpg", 1)
    path = Path(shutil.make_archive("cut", "tar", "in"))
    path.write_bytes(path.read_bytes().rstrip(b"\0")[:-10])
    with refuse(0):
        detect("cut.tar", "--out", "out.jsonl", status=1)
    ids = [row["id"] for row in table("cut.tar", out="out.jsonl", status=1)]
    assert sorted(ids) == ["cut.tar", "cut.tar::./a.jpg", "cut.tar::./b.jpg"]


def test_another_job_is_refused_unless_forced(whole, detect, run, tmp_path):
    save_bundle(tiny_bundle(seed=1), tmp_path / "retrained")
    with outage_at(10):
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
    with outage_at(10):
        detect(*SOURCES, "--out", "whole.jsonl", "--force", status=1)
    assert Path("whole.jsonl").read_bytes() == whole
    assert "going on after 10" in detect(*SOURCES, "--out", "whole.jsonl", "--force").stderr


def test_a_model_that_changes_on_the_server_stops_the_job(whole, detect):
    newer = result_of("", 1, 1, model="tiny", version="newer")
    with answers_changed(lambda place, result: newer if place > 20 else result):
        assert "no longer version" in detect(*SOURCES, "--out", "out.jsonl", status=1).stderr
    detect(*SOURCES, "--out", "out.jsonl")
    assert Path("out.jsonl").read_bytes() == whole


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
    assert "ssdserve[parquet]" in detect(photo("a.jpg"), "--out", "a.parquet", status=1).stderr


@pytest.mark.parametrize("flags", [[], ["--out", "out.jsonl"]])
def test_a_long_run_shows_progress_and_keeps_no_result(detect, monkeypatch, flags):
    def detect_iter(client, photos, model):
        version = client.list_models().models[0].version
        return (result_of("x" * (1000 + i % 2), version=version) for i, _ in enumerate(photos))

    monkeypatch.setattr(Client, "detect_iter", detect_iter)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    names = "".join(f"{index}.jpg\n" for index in range(10_000))
    detect("-", input="a.jpg")  # loads the modules
    tracemalloc.start()
    outcome = detect("-", *flags, input=names)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6_000_000  # the results come to 11 MB
    assert "100% of 10,000 photos" in outcome.stderr and "0:00:00 left" in outcome.stderr


def test_the_set_of_ids_is_a_set():
    rng, ours, theirs = random.Random(0), IdSet(), set()
    for id in (f"{rng.randrange(30_000)}\udcff" for _ in range(50_000)):
        assert (id in ours, ours.add(id)) == (id in theirs, id not in theirs)
        theirs.add(id)


def test_supervision_loads_the_coco_file(table, detect, photo):
    supervision = pytest.importorskip("supervision")
    photo("in/a.jpg"), photo("in/b/c.png", 1)
    detect("in", "--out", "out.json")
    dataset = supervision.DetectionDataset.from_coco(".", "out.json")
    for (_, pixels, found), row in zip(dataset, table("in"), strict=True):
        assert pixels.shape == (120, 160, 3)
        assert [dataset.classes[n] for n in found.class_id] == [
            d["label"] for d in row["detections"]
        ]
        assert abs(found.xyxy - [each["box"] for each in row["detections"]]).max() < 0.01
