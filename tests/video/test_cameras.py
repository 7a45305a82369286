from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdserve import Camera, Options, SetupError
from ssdserve.video.cameras import named_cameras, read_cameras, without_secrets


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("rtsp://admin:secret@cam:554/live", "rtsp://cam:554/live"),
        ("rtsp://admin:s@c/r#t@cam/live", "rtsp://cam/live"),
        ("rtsp://a:b@nvr/cam?channel=2&subtype=0", "rtsp://nvr/cam?channel=2&subtype=0"),
        ("http://cam/video.cgi?usr=admin&pwd=secret&channel=1", "http://cam/video.cgi?channel=1"),
        ("rtsp://cam/user=admin_password=secret_channel=1.sdp", "rtsp://cam/"),
        ("http://cam/video.cgi?pwd=s@cret", "http://..."),
        ("admin:secret@cam/live", "cam/live"),
        ("rtsp:/admin:secret@cam/live", "cam/live"),
        ("cam/video.cgi?pwd=secret", "cam/video.cgi"),
        ("clips/day=3/me@home.mp4", "clips/day=3/me@home.mp4"),
    ],
)
def test_names_hold_no_password(source, shown):
    assert without_secrets(source) == shown


@settings(max_examples=200, derandomize=True, database=None)
@given(
    st.text("QZ@:/?#=&;% ", max_size=8),
    st.booleans(),
    st.sampled_from(
        [
            "rtsp://admin:{}@cam/live",
            "http://admin:{}@cam/a?channel=1",
            "http://cam/a?user=admin&password={}&channel=1",
            "rtsp://cam:554/user=admin&password={}&channel=1.sdp",
            "admin:{}@cam/live",
            " rtsp://admin:{}@cam/live",
        ]
    ),
)
def test_no_part_of_any_password_is_shown(middle, escaped, form):
    password = f"Q{middle}Z"
    source = form.format(quote(password, safe="") if escaped else password)
    assert not set("QZ") & set(without_secrets(source) + repr(Camera(source)))


CAMERAS = """\
["Tür"]
source = "rtsp://admin:secret@cam/live"
fps = 5
labels = ["cat"]
tiles = "2x2"
zones.step = [[0, 0], [1, 0], [0, 1]]
ignore = [[0.5, 0.5, 1, 0.5, 1, 1]]

[yard]
source = "clips/yard.mp4"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_cameras_file(tmp_path, encoding, newline):
    (tmp_path / "cameras.toml").write_text(CAMERAS, encoding, newline=newline)
    options = Options(
        labels=("cat",),
        tiles=(2, 2),
        zones={"step": [(0, 0), (1, 0), (0, 1)]},
        ignore=[[(0.5, 0.5), (1, 0.5), (1, 1)]],
    )
    assert read_cameras(tmp_path / "cameras.toml") == [
        Camera("rtsp://admin:secret@cam/live", "Tür", 5, options),
        Camera(tmp_path / "clips/yard.mp4", "yard"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has no cameras"),
        (CAMERAS.encode("utf-16"), "not UTF-8"),
        (b"[a]\nsource = rtsp://admin:secret@cam", "not valid TOML.*line 2"),
        (b'door = "rtsp://admin:secret@cam"', r"'door': a camera is a line \[NAME\]"),
        (b'["rtsp://admin:secret@cam"]\nfps = 1', "'rtsp://cam': a camera is"),
        (b'[a]\nsource = "a.mp4"\nfps = "many"', "'a': fps is 'many'"),
        (b'[a]\nsource = "a.mp4"\nzone = 1', "'a': unknown option 'zone'"),
        (b'[a]\nsource = "a.mp4"\nzones.z = [0, 0, 640, 0, 0, 480]', "x in zone 'z' is 640"),
    ],
)
def test_a_bad_cameras_file_names_the_cause(tmp_path, content, message):
    (tmp_path / "cameras.toml").write_bytes(content)
    with pytest.raises(SetupError, match=message) as raised:
        read_cameras(tmp_path / "cameras.toml")
    assert "secret" not in str(raised.value)


def test_the_guides_cameras_file_is_valid(tmp_path):
    guide = (Path(__file__).parents[2] / "docs/cameras.md").read_text(encoding="utf-8")
    (tmp_path / "cameras.toml").write_text(guide.split("```toml")[1].split("```")[0])
    assert [camera.name for camera in read_cameras(tmp_path / "cameras.toml")] == [
        "door",
        "till",
        "yard",
    ]


def test_a_folder_gives_the_files_of_camcorders_and_recorders_but_no_playlist(tmp_path):
    videos = ["00000.MTS", "ch1.264", "ch2.265", "ch3.dav", "segment.ts"]
    for name in [*videos, "index.m3u8", "still.jpg"]:
        (tmp_path / name).touch()
    assert [camera.source.name for camera in named_cameras(tmp_path)] == videos
