"""Several models, and SIGHUP."""

import shutil
import signal
import threading
from contextlib import contextmanager

import pytest

from ssdserve.models.bundle.store import save_bundle
from tests.server.rig import CPU, GPU, JPEG, is_gone, refusal, running, tagged, wait_until
from tests.support.tiny_model import tiny_bundle


def put(models, name, seed=0, folder=None):
    save_bundle(bundle := tiny_bundle(name, seed), models / (folder or name), force=True)
    return bundle.version


def reload(rig):
    """Gives {name: version} and {name: why it was not loaded}."""
    done = rig.metric("reloads_total")
    rig.process.send_signal(signal.SIGHUP)
    rig.wait_for("reloads_total", done + 1)
    return served(rig)


def served(rig):
    rig.send(model="\0").exception()  # by its answer, the front end has read what it was told
    info = rig.client.list_models()
    return {m.name: m.version for m in info.models}, {
        f.model: f.message for f in info.load_failures
    }


@contextmanager
def traffic(rig, model):
    """Calls with no retries. Each reply is listed as (version, detections), or as its failure."""
    replies, stop = [], threading.Event()

    def call():
        while not stop.wait(0.01):
            future = rig.send(JPEG, JPEG, model=model)
            if future.exception():
                replies.append(refusal(future))
            else:
                reply = future.result()
                replies.append((reply.model_version, reply.results[1].SerializeToString()))

    thread = threading.Thread(target=call)
    thread.start()
    try:
        wait_until(lambda: replies)
        yield replies
        count = len(replies)
        wait_until(lambda: len(replies) > count + 1)
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    "device", [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
)
def test_new_changed_and_removed_bundles_fail_no_request(tmp_path, kernel_environment, device):
    models = tmp_path / "models"
    put(models, "a-removed", seed=1)
    old = put(models, "changed")
    with running(tmp_path, "--model", models, *device, env=kernel_environment) as rig:
        status, _, message = refusal(rig.send(JPEG))
        assert (status, "--default-model" in message) == ("INVALID_ARGUMENT", True)
        (worker,) = rig.workers()
        shutil.rmtree(models / "a-removed")
        new = {"changed": put(models, "changed", seed=2), "new": put(models, "new")}
        with traffic(rig, "changed") as replies:
            assert reload(rig) == (new, {})
        wait_until(lambda: is_gone(worker))
        # One answer for each version: a model's place changed, and none was taken for another.
        (first, before), (second, after) = dict.fromkeys(replies)
        assert (first, second) == (old, new["changed"])
        assert before != after
        assert rig.send(JPEG, model="new").result().results[0].SerializeToString() == before
        assert refusal(rig.send(JPEG, model="a-removed"))[:2] == ("NOT_FOUND", "unknown_model")
        assert rig.metric("restarts_total") == 0


@pytest.fixture(scope="module")
def reloading(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reload")
    put(folder / "models", "main")
    put(folder / "elsewhere", "extra", seed=1)
    flags = "--model", folder / "models", "--model", folder / "elsewhere" / "extra"
    with running(folder, *flags, "--default-model", "main", *CPU) as rig:
        yield rig


def test_models_come_from_repeated_flags_and_folders(reloading):
    assert list(served(reloading)[0]) == ["main", "extra"]
    main, extra = (reloading.send(JPEG, model=name).result() for name in ("", "extra"))
    assert (main.model, extra.model) == ("main", "extra")
    assert main.results != extra.results


def test_with_nothing_new_the_worker_stays(reloading):
    workers, before = reloading.workers(), served(reloading)
    assert reload(reloading) == before
    assert reloading.workers() == workers


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("manifest.json", b"{", "manifest is not valid"),
        ("manifest.json", b"[" * 100_000, "manifest is not valid"),
        ("manifest.json", b'{"format_version": 99}', "Upgrade"),
        ("anchors.npy", b"", "anchors.npy"),
        ("anchors.npy", b"\x93NUMPY\x01\x00\x04\x00{{{\n", "main"),
        ("network.onnx", b"junk", "main"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_broken_bundle_leaves_the_old_one_serving(reloading, name, content, words):
    path, (versions, _) = reloading.folder / "models" / "main" / name, served(reloading)
    good = path.read_bytes()
    path.write_bytes(content)
    try:
        now, failures = reload(reloading)
    finally:
        path.write_bytes(good)
    assert now == versions
    assert words in failures["main"]
    assert reloading.send(JPEG).result().model_version == versions["main"]
    assert reload(reloading) == (versions, {})


def test_a_newcomer_cannot_take_a_name_nor_a_crash_the_server(reloading):
    models, (versions, _) = reloading.folder / "models", served(reloading)
    put(models, "main", seed=7, folder="a-copy")
    put(models, "crasher")
    with traffic(reloading, "main") as replies:
        now, failures = reload(reloading)
    assert (now, {reply[0] for reply in replies}) == (versions, {versions["main"]})
    assert "both hold" in failures["main"]
    assert "signal 11" in failures[""]
    for folder in ("a-copy", "crasher"):
        shutil.rmtree(models / folder)
    assert reload(reloading) == (versions, {})


def test_a_model_that_will_not_run_does_not_keep_the_others_out(reloading):
    models, (versions, _) = reloading.folder / "models", served(reloading)
    put(models, "unrunnable")
    versions["fine"] = put(models, "fine")
    now, failures = reload(reloading)
    assert (now, list(failures)) == (versions, ["unrunnable"])
    shutil.rmtree(models / "unrunnable")


def test_a_lone_model_stays_the_default_through_an_addition_and_an_empty_folder(tmp_path):
    models = tmp_path / "models"
    versions = {"first": put(models, "first")}
    with running(tmp_path, "--model", models, *CPU) as rig, traffic(rig, "") as replies:
        versions["added"] = put(models, "added", seed=1)
        assert reload(rig) == (versions, {})
        for file in (models / "first").iterdir():
            file.unlink()
        now, failures = reload(rig)
        assert now == versions and str(models / "first") in failures["first"]
        assert rig.metric("reloads_total", outcome="failed") == rig.metric("load_failures") == 1
        for folder in versions:
            shutil.rmtree(models / folder)
        now, failures = reload(rig)
        assert now == versions and failures.keys() == versions.keys()
        assert rig.metric("reloads_total", outcome="failed") == 2
    assert {reply[0] for reply in replies} == {versions["first"]}


def test_a_call_under_way_ends_on_the_model_it_began_with(reloading):
    models, (versions, _) = reloading.folder / "models", served(reloading)
    expected = reloading.send(JPEG).result().results[0]
    wait_until(lambda: len(reloading.workers()) == 1)
    with reloading.held():
        call = reloading.send(*[tagged("long")] * 20)
        reloading.wait_for("queued_images", 21)
        shutil.rmtree(models / "main")
        newer = put(models, "main", seed=3)
        assert reload(reloading)[0]["main"] == newer != versions["main"]
    assert call.result().model_version == versions["main"]
    assert list(call.result().results) == [expected] * 20
    wait_until(lambda: len(reloading.workers()) == 1)
