"""Our own HTTP routes, through curl and requests."""

import base64
import json
import subprocess
import sys
from dataclasses import fields

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdserve import DetectError, Image, Options
from ssdserve.server.protocols.parameters import options_of
from tests.server.protocols import scene
from tests.server.protocols.scene import picture


def post(url, *files, **more):
    parts = [("image", (f"{index}.jpg", file)) for index, file in enumerate(files)]
    return requests.post(f"{url}/v1/detect", files=parts, **more)


def expected(client, *files, **options):
    images = [Image(file, f"{index}.jpg") for index, file in enumerate(files)]
    return [result.to_dict() for result in client.detect(images, **options)]


def curl(*words, cwd=None):
    command = [scene.program("curl"), "-sS", "--noproxy", "*", *words]
    return json.loads(subprocess.run(command, capture_output=True, check=True, cwd=cwd).stdout)


@pytest.mark.parametrize("path", ["/v1/detect", "/"])
def test_curl_with_a_form(url, client, tmp_path, path):
    files = picture(0), picture(1, (90, 200), orientation=6)
    for index, file in enumerate(files):
        (tmp_path / f"{index}.jpg").write_bytes(file)
    body = curl("-F", "image=@0.jpg", "-F", "image=@1.jpg", "-F", "id=r1", url + path, cwd=tmp_path)
    assert body["results"] == expected(client, *files)
    assert all(result["detections"] for result in body["results"])
    assert (body["id"], body["model"]) == ("r1", "tiny")
    assert body["model_version"] == client.detect(files[0])[0].model_version
    assert list(body["timing"]) == ["intake_ms", "queue_ms", "decode_ms", "network_ms", "total_ms"]
    assert 0 < body["timing"]["network_ms"] < body["timing"]["total_ms"]


@pytest.mark.parametrize(
    "header", ["Content-Type: image/jpeg", "Transfer-Encoding: chunked", "Expect: 100-continue"]
)
def test_curl_with_a_bare_file(url, client, tmp_path, header):
    (tmp_path / "a").write_bytes(picture())
    flags = "--expect100-timeout", "600", "-H", header, "--data-binary", "@a"
    body = curl(*flags, f"{url}/v1/detect?model={scene.ODD_MODEL}", cwd=tmp_path)
    assert body["results"] == [client.detect(picture(), scene.ODD_MODEL)[0].to_dict()]


@pytest.mark.parametrize(("keywords", "texts"), scene.OPTIONS)
def test_options_in_the_form_or_the_query(url, client, keywords, texts):
    wanted = expected(client, picture(), **keywords)
    assert post(url, picture(), data=texts).json()["results"] == wanted
    assert post(url, picture(), params=texts).json()["results"] == wanted
    image = {"id": "0.jpg", "encoded": base64.b64encode(picture()).decode()}
    for body in (
        {"images": [image], "options": keywords},
        {"images": [image], **texts},
        {"images": [image | {"options": keywords}]},
    ):
        assert requests.post(url, json=body).json()["results"] == wanted


def test_json_takes_base64_as_tools_write_it(url, client):
    plain, wrapped, safe = (
        encode(picture()).decode()
        for encode in (base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode)
    )
    texts = [plain, wrapped, safe.rstrip("="), f"data:image/jpeg;base64,{plain}", "a.jpg", "é"]
    body = json.dumps({"image": texts[0], "images": texts[1:], "id": "r1", "timeout_ms": 60_000})
    reply = requests.post(f"{url}/v1/detect", ("\ufeff" + body).encode()).json()
    found = client.detect(picture())[0].to_dict()["detections"]
    assert [result["detections"] for result in reply["results"][:4]] == [found] * 4
    assert all("not base64" in result["error"]["message"] for result in reply["results"][4:])
    assert (reply["id"], [result["id"] for result in reply["results"]]) == ("r1", [*"012345"])


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{}", 400, "no image"),
        ('{"image": "', 400, "JSON is not valid"),
        ('{"image": 1}', 400, "$.image"),
        ('{"image": "", "model": []}', 400, "$.model"),
        ('{"images": [{"data": ""}]}', 400, "unknown field `data`"),
        ('{"image": "", "threshold": 1}', 400, "the options are"),
        ('{"image": "", "nms": "a", "options": {"nms": "a"}}', 400, "twice"),
        ('{"image": "", "timeout_ms": 0.0, "options": {"id": 1}}', 400, "beside"),
        ('{"image": ' + "[" * 100_000, 400, "JSON is not valid"),
        ('{"image": ' + "[" * 1_100_000, 413, "too many values"),
        (json.dumps({"images": [""] * 9}), 413, "9 images"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_json(url, body, status, words):
    reply = requests.post(url, body)
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)


def test_every_option_has_a_parameter():
    tested = {name for _, texts in scene.OPTIONS for name in texts} | {"allow_partial"}
    assert tested == {field.name for field in fields(Options)}
    assert options_of({"allow_partial": "true"}) == Options(allow_partial=True)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from([field.name for field in fields(Options)]),
    st.text() | st.text('[]{}":,0123456789.x-e') | st.booleans() | st.integers() | st.floats(),
)
def test_any_parameter_is_read_or_refused_by_name(name, value):
    try:
        options = options_of({name: value})
    except DetectError as error:
        assert error.message.startswith(f"{name} is ")
    else:
        assert getattr(options, name) is not None
        assert options in {options}  # plans are cached by their options


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("çà; 猫 <b>.jpg".encode(), "çà; 猫 <b>.jpg"),
        (b"/a;b;c.jpg", "/a;b;c.jpg"),
        (b"caf\xe9.jpg", "caf\ufffd.jpg"),
        (b"", "0"),
    ],
)
def test_a_files_name_is_its_id(url, sent, read):
    head = b'--x\r\nContent-Disposition: form-data; name="image"; filename="%b"\r\n\r\n' % sent
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    reply = requests.post(url, data=head + picture() + b"\r\n--x--\r\n", headers=headers)
    assert reply.json()["results"][0]["id"] == read


def test_a_bad_image_fails_alone_and_only_failures_fail_the_status(url, client):
    files = b"text", picture(), b""
    reply = post(url, *files)
    assert reply.status_code == 200
    assert reply.json()["results"] == expected(client, *files)
    reply = post(url, b"text")
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "not_an_image")
    assert reply.json()["results"] == expected(client, b"text")


@pytest.mark.parametrize(
    ("more", "status", "words"),
    [
        ({"data": {"min_score": "high"}}, 400, "min_score is 'high'"),
        ({"data": {"min_score": "nan"}}, 400, "from 0 to 1"),
        ({"data": {"max_detections": "9" * 40}}, 400, "max_detections"),
        ({"data": {"threshold": "0.5"}}, 400, "the options are min_score"),
        ({"data": {"labels": "unicorn"}}, 400, "labels are cat"),
        ({"data": {"labels": "x" * 1_100_000}}, 413, "the field 'labels'"),
        ({"data": [("nms", "a"), ("nms", "b")]}, 400, "twice"),
        ({"data": {"nms": "a"}, "params": {"nms": "b"}}, 400, "twice"),
        ({"data": {str(n): "1" for n in range(100)}}, 400, "over 64 fields"),
        ({"params": {"model": "absent"}}, 404, "tiny"),
        ({"params": {"timeout_ms": "-1"}}, 400, "timeout_ms"),
        ({"params": {"timeout_ms": "0"}}, 504, "deadline"),
        ({"headers": {"Content-Encoding": "br"}}, 400, "use gzip"),
        ({"headers": {"Content-Type": "multipart/form-data"}}, 400, "boundary"),
        ({"headers": {"Content-Type": "multipart/form-data; boundary=other"}}, 400, "multipart"),
    ],
)
def test_bad_requests(url, more, status, words):
    reply = post(url, picture(), **more)
    assert reply.status_code == status
    assert words in reply.json()["error"]["message"]


def test_limits(url):
    assert post(url, *[picture()] * scene.MOST_IMAGES, params={"timeout_ms": "1e300"}).ok
    for files in ([picture()] * (scene.MOST_IMAGES + 1), [bytes(scene.MOST_BYTES + 1)]):
        reply = post(url, *files)
        assert (reply.status_code, reply.json()["error"]["code"]) == (413, "too_large")
    endless = (bytes(100_000) for _ in range(40))  # chunked: no length is declared
    assert requests.post(url, data=endless).status_code == 413


@pytest.mark.parametrize("files", [None, {"file": picture()}, {"photo": ("a.jpg", picture())}])
def test_no_image(url, files):
    reply = requests.post(f"{url}/v1/detect", files=files)
    assert reply.status_code == 400
    assert "curl -F image=@a.jpg" in reply.json()["error"]["message"]


def test_wrong_routes_answer_in_json(url):
    assert "try POST /v1/detect" in requests.get(f"{url}/detect").json()["error"]["message"]
    reply = requests.get(f"{url}/v1/detect")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "POST")


def test_models(url, two_models, client):
    body, info = requests.get(f"{url}/v1/models").json(), client.list_models()
    for listed, model in zip(body["models"], info.models, strict=True):
        assert (listed["name"], listed["version"]) == (model.name, model.version)
        assert listed["labels"] == list(model.labels)
        assert listed["defaults"]["min_score"] == pytest.approx(model.defaults.min_score)
    assert (body["default_model"], body["device"]) == ("tiny", "cpu")
    assert body["limits"]["max_request_images"] == scene.MOST_IMAGES
    assert two_models.address.endswith(f":{body['grpc_port']}")


def test_a_front_end_loads_no_http_server_unasked():
    code = "import sys, ssdserve.server.processes.frontend\n"
    code += "print({'aiohttp', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "set()\n"
