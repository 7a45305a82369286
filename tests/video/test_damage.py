"""Files that are cut short or have holes, and whole ones that might be taken for such."""

from fractions import Fraction

import av
import numpy as np
import pytest

from ssdserve import ErrorCode
from tests.video import clips
from tests.video.clips import detect_video, patches

WIDE = patches(0, (400, 144))
PAN = [WIDE[:, 5 * n : 5 * n + 192] for n in range(30)]
KINDS = {
    "a.mkv": ("libx264", {}),
    "a.webm": ("libvpx-vp9", {}),
    "browser.webm": ("libvpx-vp9", {"live": "1"}),
    "a.wmv": ("wmv2", {}),
    "a.flv": ("libx264", {}),
    "a.ts": ("libx264", {}),
    "a.avi": ("mpeg4", {}),
    "a.mp4": ("libx264", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", {"movflags": "frag_keyframe+empty_moov"}),
}


@pytest.fixture(scope="module", params=KINDS)
def whole(request, tmp_path_factory):
    codec, options = KINDS[request.param]
    path = tmp_path_factory.mktemp("whole") / request.param
    return clips.write(path, PAN, codec, encoding={"g": "10"}, container_options=options)


def outcome(detector, path):
    """How many frames are good, and the errors. Only some are detected in."""
    frames = list(detect_video(detector, path, fps=2))
    assert [frame.last for frame in frames] == [False] * (len(frames) - 1) + [True]
    return sum(frame.error is None for frame in frames), [f.error for f in frames if f.error]


def test_a_whole_file_has_no_error(detector, whole):
    assert outcome(detector, whole) == (6, [])


@pytest.mark.parametrize("share", [0.55, 0.8])
def test_a_file_that_is_cut_short_gives_its_frames_and_says_so(detector, whole, tmp_path, share):
    data = whole.read_bytes()
    (tmp_path / whole.name).write_bytes(data[: int(len(data) * share) | 1])
    good, errors = outcome(detector, tmp_path / whole.name)
    assert good >= 2
    assert errors[-1].code is ErrorCode.TRUNCATED_IMAGE


def test_a_file_with_a_hole_gives_its_frames_and_says_so(detector, whole, tmp_path):
    data = bytearray(whole.read_bytes())
    fifth = len(data) // 5
    data[2 * fifth : 3 * fifth] = bytes(fifth)
    (tmp_path / whole.name).write_bytes(data)
    good, errors = outcome(detector, tmp_path / whole.name)
    assert good >= 2
    assert errors


@pytest.mark.parametrize("name", ["a.mkv", "a.wmv", "a.flv", "a.ts"])
def test_pauses_and_sound_that_outlasts_the_pictures_are_no_damage(cpu, tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        video = clips.add_stream(container, PAN[0], KINDS[name][0])
        sound = container.add_stream("wmav2" if name == "a.wmv" else "aac", 16000, layout="mono")
        sound.bit_rate = 32000
        for number, pixels in zip([0, 1, 2, 3, 20, 21, 22], PAN, strict=False):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.pts, frame.time_base = number, Fraction(1, 10)
            container.mux(video.encode(frame))
        noise = np.random.default_rng(0).uniform(-1, 1, (1, 8 * 16000)).astype(np.float32)
        samples = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
        samples.sample_rate, samples.pts = 16000, 0
        container.mux([*sound.encode(samples), *sound.encode(None), *video.encode(None)])
    frames = list(detect_video(cpu, tmp_path / name))
    assert [frame.error for frame in frames] == [None] * 7
    assert frames[-1].time == pytest.approx(2.2)


def test_an_avi_is_held_to_its_stated_length_if_it_has_one(cpu, tmp_path):
    data = clips.write(tmp_path / "a.avi", PAN, "mpeg4").read_bytes()
    (tmp_path / "a.avi").write_bytes(data[: data.index(b"00dc", len(data) // 2)])
    assert "cut short" in outcome(cpu, tmp_path / "a.avi")[1][0].message
    clips.write(tmp_path / "b.avi", PAN, "mpeg4", options={"seekable": "0"})
    assert outcome(cpu, tmp_path / "b.avi") == (6, [])


def test_a_recording_that_starts_between_key_frames_is_no_damage(detector, tmp_path):
    data = clips.write(tmp_path / "a.ts", PAN, encoding={"g": "10"}).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 188 // 5 * 188 :])
    assert outcome(detector, tmp_path / "a.ts") == (4, [])


def test_a_recording_that_was_killed_is_called_unfinished(cpu, tmp_path):
    data = clips.write(tmp_path / "a.mp4", PAN[:3]).read_bytes()
    (tmp_path / "a.mp4").write_bytes(data[: data.index(b"moov") - 4])
    (frame,) = detect_video(cpu, tmp_path / "a.mp4")
    assert "the MP4 is unfinished" in frame.error.message


def test_a_browsers_recording_with_transparency_and_a_pause_is_no_damage(cpu, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 4), np.uint8)
    with av.open(str(tmp_path / "a.webm"), "w", container_options={"live": "1"}) as container:
        video = clips.add_stream(container, noise[0], "libvpx-vp9", layout="yuva420p")
        for number, pixels in zip([0, 1, 2, 20, 21], noise, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, "rgba")
            frame.pts, frame.time_base = number, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
    assert outcome(cpu, tmp_path / "a.webm") == (2, [])
