"""The page with a slow or failing server, hasty clicks and a small screen."""

import pytest

from ssdserve import Client
from ssdserve.models.bundle.store import save_bundle
from ssdserve.scripts.local_server import local_server
from tests.server.protocols import scene
from tests.server.protocols.http.page.browsing import (
    EDGES,
    assert_drawn,
    choose,
    run_both_calls,
    settle,
)
from tests.server.protocols.scene import picture
from tests.support.tiny_model import tiny_bundle

FOCUS_IN_VIEWER = "document.activeElement.matches('#viewer *')"


def hold(page, path):
    """Leaves the requests for `path` unanswered, and lists their routes."""
    held = []
    page.route(f"**/{path}", lambda route: held.append(route))
    return held


def shown(visit, server, files, threshold="0.05"):
    page = visit(server)
    page.fill("#threshold", threshold)
    choose(page, files)
    settle(page)
    return page


def test_the_larger_view_shows_only_current_boxes_and_keeps_the_focus(visit, two_models, client):
    page = shown(visit, two_models, {"a.jpg": picture()})
    held = hold(page, "v1/detect")
    page.select_option("#model", scene.ODD_MODEL)
    page.press(".enlarge", "Enter")
    assert page.inner_text("#viewer .status") == "Detecting…"
    assert page.locator("#viewer :is(.box, li)").count() == 0
    page.keyboard.press("ArrowDown")
    scene.wait_for(lambda: page.evaluate("0") or held)
    held[0].continue_()
    settle(page)
    (result,) = client.detect(picture(), scene.ODD_MODEL, min_score=0.5)
    captions = page.locator("#viewer .box").all_text_contents()[::-1]
    assert [text.rsplit(" ", 1)[0] for text in captions] == result.labels != []
    assert page.locator("#viewer .status").is_hidden() and page.evaluate(FOCUS_IN_VIEWER)

    page.unroute("**/v1/detect")
    page.keyboard.press("ArrowDown")
    page.evaluate("t => (t.value = 0.05, t.oninput())", page.query_selector("#threshold"))
    settle(page)  # as after a reload of the models, the list was replaced under the focus
    assert page.evaluate(FOCUS_IN_VIEWER)
    page.keyboard.press("ArrowDown")
    assert page.locator("#viewer .chosen").count() == 1
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.className") == "enlarge"


def test_the_larger_view_opens_at_the_top(visit, two_models):
    page = shown(visit, two_models, {"a.jpg": picture(0), "b.jpg": picture(1)})
    scrolled = "[...document.querySelectorAll('#viewer *')].some(e => e.scrollTop + e.scrollLeft)"
    page.locator(".enlarge").first.click()
    page.locator("#viewer li button").last.click()
    assert page.evaluate(scrolled)
    page.click("#viewer .close")
    page.locator(".enlarge").last.click()
    assert page.locator("#viewer li").count() > 30 and not page.evaluate(scrolled)


def test_at_the_token_prompt_it_notices_a_restart(visit, locked_server, two_models):
    page = visit(locked_server)
    page.fill("#token", "half typ")
    page.route("**/v1/models", lambda route: route.abort())
    page.wait_for_selector("#problem:text('cannot reach the server')")
    page.unroute("**/v1/models")
    page.wait_for_selector("#sign-in:visible")
    assert page.input_value("#token") == "half typ"
    open_server = f"http://{two_models.http_address}/v1/models"
    page.route("**/v1/models", lambda route: route.fulfill(response=route.fetch(url=open_server)))
    page.wait_for_selector("#call:visible")
    assert page.locator("#sign-in").is_hidden()
    page.unroute_all(behavior="ignoreErrors")


def test_a_hung_server_is_reported_and_its_recovery_followed(visit, two_models, client):
    page = shown(visit, two_models, {"a.jpg": picture()})
    hold(page, "v1/detect")
    models = hold(page, "v1/models")
    scene.wait_for(lambda: page.evaluate("0") or models)  # a poll that began with no time limit
    page.evaluate("window.hurry = true; threshold.value = 0.3; threshold.oninput()")
    models[0].abort()
    page.wait_for_selector("#problem:text('the server did not answer in 5 s')")
    page.wait_for_selector("article .error:text('the server did not answer in')")
    page.evaluate("window.hurry = false")
    page.unroute_all(behavior="ignoreErrors")
    page.wait_for_selector("article .box")
    assert_drawn(page, client.detect(picture(), min_score=0.3)[0])
    page.wait_for_selector("#problem", state="hidden")


def test_a_passing_failure_hides_no_picture(visit, two_models, client):
    page = shown(visit, two_models, {"a.jpg": picture()})
    page.route("**/v1/detect", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway"))
    page.fill("#threshold", "0.3")
    page.wait_for_selector("article .error:text('status 502')")
    assert page.locator("article img").is_visible() and page.locator(".box").count() == 0
    page.click(".enlarge")
    page.unroute("**/v1/detect")
    page.wait_for_selector("#viewer .box")
    page.click("#viewer .close")
    assert_drawn(page, client.detect(picture(), min_score=0.3)[0])


def test_the_copied_calls_take_any_number_of_photos(visit, two_models, client, tmp_path):
    """More files and more bytes than one request may have, and two photos of one name."""
    files = {f"{n}.jpg": picture(n) + bytes(400_000 * (n < 3)) for n in range(12)}
    page = shown(visit, two_models, files, "0.5")
    choose(page, {"3.jpg": picture(99)})
    files = {"3 (2).jpg": picture(99)} | files
    assert page.locator(".name").all_text_contents() == list(files)
    assert "in place of 3 (2).jpg" in page.inner_text("#renamed")
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    expected = [r.to_dict()["detections"] for r in client.detect(files.values(), min_score=0.5)]
    for printed in run_both_calls(page, tmp_path):
        assert [result["detections"] for result in printed] == expected


def test_a_double_click_removes_one_photo(visit, two_models):
    page = shown(visit, two_models, {f"{name}.jpg": picture() for name in "abc"}, "1")
    page.locator(".remove").first.dblclick()
    assert page.locator(".name").all_text_contents() == ["b.jpg", "c.jpg"]
    page.keyboard.press("Enter")  # the focus has gone on to the next photo's ×
    page.locator(".remove").first.click()
    assert page.locator("article").count() == 0


@pytest.mark.parametrize("screen", [(390, 750), (667, 340)], ids=str)
def test_on_a_phone_controls_fit_a_finger_and_larger_is_larger(visit, two_models, screen):
    sizes = (320, 240), (240, 400), (640, 200)
    page = shown(visit, two_models, {f"{size}.jpg": picture(size=size) for size in sizes}, "0.3")
    page.set_viewport_size({"width": screen[0], "height": screen[1]})
    assert page.evaluate("document.documentElement.scrollWidth") <= screen[0]

    def least_side():
        controls = page.locator(":is(button, select, #threshold, #languages label):visible")
        edges = controls.evaluate_all(f"all => all.map({EDGES})")
        return min(min(right - left, bottom - top) for left, top, right, bottom in edges)

    assert least_side() >= 44
    for card in page.locator("article").all():
        card.locator(".enlarge").tap()
        small, large = (at.locator("img").bounding_box() for at in (card, page.locator("#viewer")))
        assert large["width"] >= small["width"] and least_side() >= 44
        page.tap("#viewer .close")


def test_in_a_crowd_no_label_hides_another_label_or_box(visit, two_models):
    def crowd(route):
        reply = route.fetch().json()
        (result,) = reply["results"]
        corners = [(x, y) for y in (60, 90, 120) for x in range(20, 200, 25)] + [(200, 200)]
        boxes = [[x, y, x + 22, y + 28] for x, y in corners]
        result["detections"] = [result["detections"][0] | {"box": box} for box in boxes]
        route.fulfill(json=reply)

    def overlaps(one, other):
        return all(min(one[i + 2], other[i + 2]) - max(one[i], other[i]) > 1 for i in (0, 1))

    page = shown(visit, two_models, {"a.jpg": picture(size=(320, 240))})
    page.route("**/v1/detect", crowd)
    page.fill("#threshold", "0.06")
    settle(page)
    for width in (1280, 400):
        page.set_viewport_size({"width": width, "height": 900})
        page.evaluate("new Promise(r => requestAnimationFrame(() => requestAnimationFrame(r)))")
        boxes = page.locator(".box").evaluate_all(f"all => all.map({EDGES})")
        labels = page.locator(".box span:visible").evaluate_all(f"all => all.map({EDGES})")
        assert len(boxes) == 25 and len(labels) >= 3
        assert all(sum(overlaps(label, each) for each in labels + boxes) == 1 for label in labels)
    page.locator(".crowded").first.hover()
    assert page.locator(".box span:visible").count() == len(labels) + 1


def test_versions_are_offered(visit, tmp_path):
    for number in (2, 10):
        save_bundle(tiny_bundle(seed=number), tmp_path / "det" / str(number))
    flags = "--use-gpu", "no", "--workers", 1, "--http-port", 0, "--model", tmp_path
    with local_server(*flags) as server, Client(server.address) as client:
        page = shown(visit, server, {"a.jpg": picture()}, "0.5")
        offered = page.locator("#model option").all_text_contents()
        assert offered == ["det (the highest version, now 10)", "det@10", "det@2"]
        assert_drawn(page, client.detect(picture(), "det@10", min_score=0.5)[0])
        page.select_option("#model", "det@2")
        assert_drawn(page, client.detect(picture(), "det@2", min_score=0.5)[0])
        assert page.inner_text("#about-model").startswith("Version 2,")
        assert 'model="det@2"' in page.inner_text("#snippet")
