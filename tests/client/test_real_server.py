"""Both clients against a real server."""

import io

import numpy as np
import PIL.Image
import pytest

from ssdserve import DetectError, Image, Options, RawPixels

PATCHES = np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)
PIXELS = PATCHES.repeat(10, 0).repeat(10, 1)


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


@pytest.fixture
def client(connect, tiny_server):
    return connect(tiny_server)


def test_every_form_of_a_picture_gives_the_same_boxes(client, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(encoded(PIXELS))
    with path.open("rb") as file:
        forms = [path, str(path), path.read_bytes(), file, PIL.Image.fromarray(PIXELS), PIXELS]
        forms += [RawPixels.from_array(PIXELS[..., ::-1], "bgr"), Image(path, "door")]
        first, *others = client.detect(forms)
    assert (first.width, first.height, first.model) == (120, 90, "tiny")
    assert first.detections != client.detect(PIXELS[..., ::-1])[0].detections
    assert [result.id for result in others] == [str(path), "2", "3", "4", "5", "6", "door"]
    for result in others:
        assert result.labels == first.labels
        np.testing.assert_allclose(result.boxes, first.boxes, atol=0.01)


def test_grey_and_nv12_frames_give_the_boxes_of_their_pixels(client):
    cv2 = pytest.importorskip("cv2")
    planar = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YUV_I420)
    nv12 = np.vstack([planar[:90], planar[90:].reshape(2, -1).T.reshape(45, 120)])
    grey = PIXELS[..., 1]
    for frame, same in [
        (RawPixels.from_array(nv12, "nv12"), cv2.cvtColor(nv12, cv2.COLOR_YUV2RGB_NV12)),
        (grey, encoded(grey)),
    ]:
        ours, reference = client.detect([frame, same], min_score=0.01, max_detections=3)
        assert (ours.width, ours.height, len(ours.boxes)) == (120, 90, 3)
        np.testing.assert_allclose(ours.boxes, reference.boxes, atol=0.5)


def test_each_bad_image_names_its_cause_and_its_neighbours_get_boxes(client, tmp_path):
    good = encoded(PIXELS, "JPEG")
    bad = {
        "empty_image": b"",
        "truncated_image": good[: len(good) // 2],
        "not_an_image": b"<html></html>",
        "unreadable_file": tmp_path / "absent.jpg",
        "invalid_argument": RawPixels(bytes(5), 2, 2),
    }
    first, *failed, last = client.detect([good, *bad.values(), good])
    assert [result.error.code for result in failed] == list(bad)
    assert first.boxes.size
    np.testing.assert_allclose(first.boxes, last.boxes, atol=0.01)


def test_an_images_options_override_the_requests(client):
    own = Image(PIXELS, options=Options(max_detections=1))
    results = client.detect([own, PIXELS], min_score=0.01, max_detections=5)
    assert [len(result.detections) for result in results] == [1, 5]


def test_more_than_one_message_holds(client):
    count = client.list_models().limits.max_request_images + 1
    frames = [np.zeros((1, width), np.uint8) for width in range(1, count + 1)]
    frames.append(np.zeros((3000, 4000), np.uint8))
    assert [result.width for result in client.detect(frames)] == [*range(1, count + 1), 4000]


def test_a_stream_goes_on_past_a_bad_frame(client):
    results = list(client.stream([PIXELS, b"", PIXELS[:50]]))
    assert [(r.height, r.error and r.error.code) for r in results] == [
        (90, None),
        (0, "empty_image"),
        (50, None),
    ]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [({"model": "yolo"}, "unknown_model"), ({"labels": ["ufo"]}, "invalid_argument")],
)
def test_a_bad_request_raises(client, arguments, code):
    with pytest.raises(DetectError) as caught:
        client.detect(PIXELS, **arguments)
    assert caught.value.code == code


def test_the_server_describes_itself(client):
    info = client.list_models()
    [model] = info.models
    assert (info.device, info.default_model) == ("cpu", "tiny")
    assert (model.labels, model.class_ids) == (("cat", "dog", "bird"), (1, 2, 4))
    assert (model.input_width, model.defaults.min_score) == (48, pytest.approx(0.3))
    assert model.version == client.detect(PIXELS)[0].model_version
