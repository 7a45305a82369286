"""Which URLs are files and which are live, and whose certificates are trusted."""

import io
import time
from contextlib import closing
from itertools import islice

import av
import numpy as np
import pytest

from ssdserve import Camera, DetectError
from tests.server.protocols.scene import self_signed
from tests.video import clips
from tests.video.clips import detect_video, patches
from tests.video.live import RtspCamera, Site, until

PICTURES = [patches()] * 10
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov+default_base_moof"}


@pytest.fixture
def site(stack, tmp_path):
    return lambda *tls: stack.enter_context(closing(Site(tmp_path, *tls)))


def write_playlist(folder, first, end, ended=False, base=""):
    """Of segments that are one second long."""
    head = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:{first}\n"
    entries = "".join(f"#EXTINF:1,\n{base}a{n}.ts\n" for n in range(first, end))
    (folder / "next.m3u8").write_text(head + entries + "#EXT-X-ENDLIST\n" * ended)
    (folder / "next.m3u8").replace(folder / "a.m3u8")


def write_segments(folder, count):
    options = {"hls_time": "1", "hls_list_size": "0"}
    clips.write(folder / "a.m3u8", PICTURES * count, encoding={"g": "10"}, options=options)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx-vp9", {"live": "1"}),
        ("a.ts", "libx264", {}),
        ("a.mp4", "libx264", FRAGMENTS),
    ],
)
def test_a_file_at_a_url_plays_once(cpu, site, tmp_path, name, codec, options, chunked):
    clips.write(tmp_path / name, PICTURES, codec, rate=1, container_options=options)
    url = f"{site().url.upper()}/{name}{'?chunked' * chunked}"
    frames = list(islice(detect_video(cpu, url), 15))
    assert [(f.number, round(f.time), f.error) for f in frames] == [(n, n, None) for n in range(10)]


def test_an_absent_file_is_given_up(cpu, site):
    (frame,) = detect_video(cpu, f"{site().url}/a.mkv")
    assert "404" in frame.error.message


def test_an_unfinished_mp4_is_given_up(cpu, site, tmp_path):
    data = clips.write(tmp_path / "a.mp4", PICTURES).read_bytes()
    (tmp_path / "a.mp4").write_bytes(data[: data.index(b"moov") - 4])
    (frame,) = detect_video(cpu, f"{site().url}/a.mp4")
    assert "the MP4 is unfinished" in frame.error.message


def test_an_mp4_that_cannot_be_sought_says_so(cpu, site, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 256, (100, 144, 192, 3), np.uint8))
    clips.write(tmp_path / "a.mp4", noise)
    (frame,) = detect_video(cpu, f"{site().url}/a.mp4?chunked")
    assert "index at the end" in frame.error.message


@pytest.mark.parametrize("cleanly", [True, False])
def test_live_fragmented_mp4_is_called_again(detector, site, cleanly):
    """It has a duration and may end cleanly, as a relay's stream does when its camera goes away."""

    def live():
        file = io.BytesIO()
        with av.open(file, "w", "mp4", container_options=FRAGMENTS) as container:
            stream = clips.add_stream(container, PICTURES[0], g="2", tune="zerolatency")
            for pixels in PICTURES:
                sent = file.tell()
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
                time.sleep(0.1)
                yield file.getvalue()[sent:]
        if not cleanly:
            raise ConnectionAbortedError

    (server := site()).streams["/live.mp4"] = live
    with detect_video(detector, f"{server.url}/live.mp4") as frames:
        down = until(frames, lambda frame: frame.events)
        up = until(frames, lambda frame: frame.events)
    assert [event.kind for event in down.events] == ["camera_down"]
    assert [event.kind for event in up.events] == ["camera_up"]
    assert up.error is None and up.number >= down.number > 0


def test_live_hls_is_thinned_by_its_own_clock_and_does_not_replay(cpu, site, tmp_path):
    write_segments(tmp_path, 3)
    write_playlist(tmp_path, 0, 1)
    server, frames = site(), []
    with detect_video(cpu, f"{server.url}/a.m3u8", fps=5) as run:
        frames.append(next(run))
        write_playlist(tmp_path, 0, 3, ended=True)
        while not frames[-1].notice:
            frames.append(next(run))
        asked = len(server.requests)
        while len(server.requests) < asked + 3:  # it has found the playlist ended, twice
            time.sleep(0.02)
        run.remove(frames[0].source)
        assert [frame.notice for frame in run] == [True]
    assert sum(1 + frame.dropped for frame in frames[:-1]) == 15
    assert len(frames) > 6  # thinning by arrival would keep one of each burst
    assert all(
        f.number % 2 == 0 and f.stream_time == pytest.approx(f.number / 10) for f in frames[:-1]
    )


@pytest.fixture
def authorities(tmp_path):
    """Two certificates, each with its key."""
    for name in "ab":
        (tmp_path / name).mkdir()
    return [self_signed(tmp_path / name) for name in "ab"]


@pytest.mark.parametrize("name", ["a0.ts", "a.m3u8"])
def test_https_is_verified(cpu, site, tmp_path, authorities, name, monkeypatch):
    (ours, key), (other, _) = authorities
    write_segments(tmp_path, 1)
    url = f"{site(ours, key).url}/{name}"
    cameras = [
        Camera(url, "public"),
        Camera(url, "other", ca=other),
        Camera(url, "private", ca=ours),
        Camera(url, "unchecked", verify=False),
    ]
    errors = {frame.source: frame.error for frame in detect_video(cpu, cameras, fps=1)}
    assert errors["private"] is errors["unchecked"] is None
    assert all("TLS certificate" in errors[name].message for name in ("public", "other"))
    monkeypatch.setenv("SSL_CERT_FILE", str(ours))
    assert [frame.error for frame in detect_video(cpu, url, fps=1)] == [None]


def test_each_hls_segment_is_verified(cpu, site, tmp_path, authorities):
    ours, other = authorities
    write_segments(tmp_path, 1)
    write_playlist(tmp_path, 0, 1, ended=True, base=f"{site(*other).url}/")
    (frame,) = detect_video(cpu, f"{site(*ours).url}/a.m3u8", ca=ours[0])
    assert "TLS certificate" in frame.error.message


def test_hls_in_one_file_is_read_by_ranges(cpu, site, tmp_path, authorities):
    options = {"hls_time": "1", "hls_flags": "single_file", "hls_segment_type": "fmp4"}
    clips.write(tmp_path / "a.m3u8", PICTURES * 2, encoding={"g": "10"}, options=options)
    frames = detect_video(cpu, f"{site(*authorities[0]).url}/a.m3u8", fps=1, ca=authorities[0][0])
    assert [(frame.number, frame.error) for frame in frames] == [(0, None), (10, None)]


def test_rtsps_is_verified(cpu, stack, tmp_path, authorities):
    camera = stack.enter_context(closing(RtspCamera(tmp_path, *authorities[0])))
    camera.start(PICTURES)
    (refused,) = detect_video(cpu, camera.secure_url)
    assert "TLS certificate" in refused.error.message
    with detect_video(cpu, camera.secure_url, ca=authorities[0][0]) as frames:
        assert until(frames, lambda frame: not frame.notice).detections


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("", "no certificate")])
def test_a_bad_file_of_authorities_is_refused_at_once(cpu, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "ca.pem").write_text(content)
    with pytest.raises(DetectError, match=cause):
        detect_video(cpu, "a.mp4", ca=tmp_path / "ca.pem")
