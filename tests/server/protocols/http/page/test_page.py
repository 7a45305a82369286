"""The page at `/`, in Chromium."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from ssdserve import Client, Security
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.local_server import local_server
from tests.server.protocols import scene
from tests.server.protocols.http.page.browsing import (
    EDGES,
    assert_drawn,
    choose,
    copied,
    run_both_calls,
    settle,
)
from tests.server.protocols.scene import picture
from tests.support import image_files

# Markup, and the syntax of the shell, of curl's -F and of Python.
AWKWARD_NAME = """-<img src=x onerror=alert(1)>;type=a,b '$(touch hit)' "q" \\ 猫.jpg"""


def test_a_dropped_photo_follows_the_controls(visit, two_models, client):
    page, file = visit(two_models), picture(orientation=6)
    page.wait_for_selector("#call")
    carried = page.evaluate_handle(
        """bytes => {
            const carried = new DataTransfer();
            carried.items.add(new File([new Uint8Array(bytes)], "turned.jpg"));
            return carried;
        }""",
        list(file),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": carried})
    for threshold in ("0.9", "0.1", "0.25"):  # faster than the answers come
        page.fill("#threshold", threshold)
    assert_drawn(page, client.detect(file, min_score=0.25)[0])
    page.select_option("#tiles", "2x2")
    assert_drawn(page, client.detect(file, min_score=0.25, tiles=(2, 2))[0])
    page.select_option("#most", "10")
    page.select_option("#model", scene.ODD_MODEL)
    options = {"min_score": 0.5, "tiles": (2, 2), "max_detections": 10}
    assert_drawn(page, client.detect(file, scene.ODD_MODEL, **options)[0])

    with page.expect_response("**/v1/detect") as answer:
        page.fill("#threshold", "1")
    settle(page)
    assert page.locator(".box").count() == 0 and "Nothing" in page.inner_text(".found")
    times = dict(text.split()[:2] for text in page.locator(".stages li").all_text_contents())
    shown = {f"{stage}_ms": float(time) for stage, time in times.items()}
    assert shown == pytest.approx(answer.value.json()["timing"], abs=0.051)


def test_names_and_labels_stay_text_and_the_copied_calls_run(visit, two_models, client, tmp_path):
    files = {AWKWARD_NAME: picture(0), "plain.jpg": picture(1)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    page = visit(two_models)
    page.select_option("#model", scene.ODD_MODEL)
    page.select_option("#tiles", "2x2")
    page.fill("#threshold", "0.1")
    choose(page, files)
    results = client.detect(files.values(), scene.ODD_MODEL, min_score=0.1, tiles=(2, 2))
    for card, result in enumerate(results):
        assert_drawn(page, result, card)
    assert scene.MARKUP in page.inner_text(".found")
    assert page.locator(".name").all_text_contents() == list(files)
    assert page.locator("article img").count() == len(files)
    for printed in run_both_calls(page, tmp_path):
        assert [r["detections"] for r in printed] == [r.to_dict()["detections"] for r in results]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)


def test_files_that_fail(visit, two_models):
    page = visit(two_models)
    page.fill("#threshold", "0.3")
    tiff, huge = picture(kind="TIFF"), bytes(scene.MOST_BYTES + 1)
    choose(page, {"notes.txt": b"some text", "huge.jpg": huge, "scan.tif": tiff})
    settle(page)
    text, large, scan = page.locator("article").all()
    assert "not an image" in text.locator(".error").inner_text()
    assert "the limit is 1,000,000" in large.locator(".error").inner_text()
    assert scan.locator(".box").count() > 0
    text.locator(".remove").click()
    assert page.locator(".name").all_text_contents() == ["huge.jpg", "scan.tif"]
    assert "notes.txt" not in page.inner_text("#snippet")


def test_a_token_is_asked_for_and_never_shown(visit, locked_server, client, tmp_path):
    (tmp_path / "a.jpg").write_bytes(picture())
    page = visit(locked_server)
    choose(page, {"a.jpg": picture()})
    page.fill("#token", "wrong")
    page.press("#token", "Enter")
    page.wait_for_selector("#problem:text('the token is wrong')")
    page.fill("#token", scene.TOKEN)
    page.press("#token", "Enter")
    (result,) = client.detect(picture(), min_score=0.5)
    assert_drawn(page, result)
    for (printed,) in run_both_calls(page, tmp_path):
        assert printed["detections"] == result.to_dict()["detections"]
    assert scene.TOKEN not in copied(page, "python") + copied(page, "curl")


def test_the_picture_is_the_one_that_the_server_saw(visit, two_models):
    pytest.importorskip("pillow_heif").register_heif_opener()
    upright = image_files.picture(240, 160)
    files = {
        f"{kind} {turn}": image_files.saved(
            image_files.as_stored(upright, turn), kind, exif=image_files.exif(turn)
        )
        for kind, turn in [("PNG", 3), ("WEBP", 2), ("WEBP", 7), ("TIFF", 6), ("HEIF", 8)]
    }
    later = {"save_all": True, "append_images": [upright.rotate(180)], "duration": [20, 60_000]}
    files["GIF"] = image_files.saved(upright, "GIF", **later)
    page = visit(two_models)
    page.fill("#threshold", "1")
    choose(page, files)
    settle(page)
    for name, image in zip(files, page.locator("article img").all(), strict=True):
        seen = Image.open(BytesIO(image.screenshot())).convert("RGB").resize(upright.size)
        assert np.abs(np.asarray(seen, int) - np.asarray(upright)).mean() < 8, name


def test_a_folder_and_a_file_that_has_gone_are_named(visit, two_models, tmp_path):
    (tmp_path / "holiday").mkdir()
    (tmp_path / "a.jpg").write_bytes(picture())
    page = visit(two_models)
    page.wait_for_selector("#call")
    paths = [str(tmp_path / "holiday"), str(tmp_path / "a.jpg")]
    drag = {"x": 800, "y": 300, "data": {"items": [], "files": paths, "dragOperationsMask": 1}}
    browser = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", drag | {"type": step})
    settle(page)
    folder, photo = page.locator("article .error").all()
    assert "is a folder" in folder.inner_text() and photo.is_hidden()
    (tmp_path / "a.jpg").unlink()
    page.fill("#threshold", "0.2")
    settle(page)
    assert "cannot be read" in photo.inner_text()


def test_it_follows_a_restart_and_keeps_its_settings(visit, tiny_model, tmp_path):
    save_bundle(scene.odd_bundle(), tmp_path / "odd")
    (tmp_path / "tokens").write_text(scene.TOKEN)
    flags = "--use-gpu", "no", "--workers", 1, "--frontends", 1, "--model", tiny_model
    with local_server(*flags, "--http-port", 0) as first:
        page = visit(first)
        page.fill("#threshold", "0.25")
        page.select_option("#tiles", "2x2")
        page.select_option("#most", "10")
        page.route("**/v1/detect", lambda route: route.abort())
        choose(page, {"failed.jpg": picture()})
        page.wait_for_selector("article .error:text('cannot reach the server')")
    page.wait_for_selector("#problem:text('cannot reach the server')")
    page.unroute("**/v1/detect")
    choose(page, {"waiting.jpg": picture()})
    waiting = page.locator("article").first
    assert waiting.locator(".status").inner_text() == "Waiting for the server…"
    assert waiting.locator("img").is_hidden()

    flags += "--model", tmp_path / "odd", "--default-model", scene.ODD_MODEL
    flags += "--token-file", tmp_path / "tokens", "--http-port", first.http_address.split(":")[1]
    with local_server(*flags) as second:
        page.fill("#token", scene.TOKEN)
        page.press("#token", "Enter")
        page.wait_for_selector("#model option:nth-child(2)", state="attached")
        with Client(second.address, Security(token=scene.TOKEN)) as client:
            options = {"min_score": 0.25, "tiles": (2, 2), "max_detections": 10}
            [result] = client.detect(picture(), "tiny", **options)
        for card in range(2):
            assert_drawn(page, result, card)


def test_the_larger_view_works_by_keyboard_and_touch_and_shows_keypoints(visit, two_models):
    found = [
        {"label": "face", "class_id": 1, "score": 0.9, "box": [40, 40, 200, 200]},
        {"label": "speck", "class_id": 2, "score": 0.6, "box": [300, 10, 306, 16]},
    ]
    found[0]["keypoints"] = [[80, 90], [160, 100]]

    def answer(route):
        body = route.fetch(post_data=picture(), headers={"Content-Type": "image/jpeg"}).json()
        body["results"][0]["detections"] = found
        route.fulfill(json=body)

    page = visit(two_models)
    page.route("**/v1/detect", answer)
    choose(page, {"a.jpg": picture()})
    settle(page)
    assert page.locator("article .box span:visible").all_inner_texts() == [
        "speck 0.60",
        "face 0.90",
    ]
    page.press(".enlarge", "Enter")
    for place in ("article", "#viewer"):
        left, top, right, _ = page.locator(f"{place} img").evaluate(EDGES)
        dots = np.array(page.locator(f"{place} .keypoint").evaluate_all(f"a => a.map({EDGES})"))
        centres = ((dots[:, :2] + dots[:, 2:]) / 2 - [left, top]) * 320 / (right - left)
        np.testing.assert_allclose(centres, found[0]["keypoints"], atol=0.5)

    def labels():
        return page.locator("#viewer .box span:visible").all_inner_texts()

    assert labels() == []
    page.keyboard.press("ArrowDown")
    assert labels() == ["face 0.90"]
    page.keyboard.press("ArrowDown")
    assert labels() == ["speck 0.60"]
    left, top, right, bottom = page.locator(".chosen .box").evaluate(EDGES)
    stage = page.locator(".stage").evaluate(EDGES)
    assert right - left > 100 and stage[0] <= left and right <= stage[2]
    assert stage[1] <= top and bottom <= stage[3]
    page.keyboard.press("Escape")
    assert page.locator("#viewer").is_hidden()

    page.set_viewport_size({"width": 390, "height": 800})
    page.tap("article .mount")
    page.tap("#viewer li:has-text('speck') button")
    assert labels() == ["speck 0.60"]
    page.tap("#viewer li:has-text('speck') button")
    assert labels() == []
    page.tap("#viewer .close")
    assert page.locator("#viewer").is_hidden()
