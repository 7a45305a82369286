"""`--draw`, `--crops` and `--redact`."""

import io
import tarfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def pixels(path):
    return np.asarray(PIL.Image.open(path).convert("L"), int)


def test_a_run_replaces_its_own_pictures_and_nothing_else(detect, photo):
    photo("in/a.jpg"), photo("in/a.png", 1)
    detect("in", "--draw", "in")
    first = files("in")
    assert sorted(first) == ["a-2.jpg", "a-3.jpg", "a.jpg", "a.png"]
    detect("in", "--draw", "in", "--max-detections", 1)
    assert {name for name, data in files("in").items() if data != first[name]} == {
        "a-2.jpg",
        "a-3.jpg",
    }


def test_an_edited_drawing_is_kept(detect, photo):
    detect(photo("a.jpg"), "--draw", "out")
    with PIL.Image.open("out/a.jpg") as picture:
        picture.rotate(180).save("out/a.jpg", comment=picture.info["comment"])
    edited = files("out")
    for _ in range(2):
        detect("a.jpg", "--draw", "out")
    assert (sorted(files("out")), files("out")["a.jpg"]) == (["a-2.jpg", "a.jpg"], edited["a.jpg"])


def test_the_drawing_of_another_photo_of_the_same_name_is_kept(detect, photo):
    drawings = []
    for seed in range(2):
        detect(photo("card/a.jpg", seed), "--draw", "out")
        drawings.append(files("out"))
    assert (sorted(drawings[1]), drawings[1]["a.jpg"]) == (
        ["a-2.jpg", "a.jpg"],
        drawings[0]["a.jpg"],
    )


def test_pictures_never_become_input_and_photos_among_them_do(detect, table, photo):
    photo("in/a.jpg"), photo("in/out/mine.jpg", 1)
    flags = "--draw", "in/out", "--crops", "in/crops", "--redact", "in/safe"
    for _ in range(2):
        assert [row["id"] for row in table("in", *flags)] == ["in/a.jpg", "in/out/mine.jpg"]
    assert "pictures that ssdserve made" in detect("in", *flags).stderr
    named = table("in/out/a.jpg", "in/out/mine.jpg", "--draw", "in/out")
    assert (
        [row["id"] for row in named] == [row["id"] for row in table("in/out")] == [named[0]["id"]]
    )
    assert len(table("in/safe")) == 2  # to check a redaction


def test_crops_are_the_boxes_of_the_upright_photo(table, photo):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    upright = np.rot90(pixels(photo("in/x/a.png", size=(400, 300), exif=exif)), -1)
    [row] = table("in", "--crops", "out")
    assert len(files("out")) == len(row["detections"]) > 1
    for index, found in enumerate(row["detections"]):
        (x1, y1), (x2, y2) = np.floor(found["box"][:2]), np.ceil(found["box"][2:])
        wanted = upright[int(y1) : int(y2), int(x1) : int(x2)]
        assert abs(pixels(f"out/{found['label']}/x/a_{index}.jpg") - wanted).mean() < 3


def test_a_redacted_copy_has_no_detail_in_its_boxes_and_no_metadata(table, photo, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 3
    exif.get_ifd(0x8825)[2] = (51.0, 30.0, 0.0)
    secrets = {"exif": exif, "xmp": b"<exif:GPSLatitude>", "comment": b"home"}
    path = photo("in/a.jpg", size=(640, 480), quality=98, **secrets)
    thumbnail = photo("small.jpg").read_bytes()
    path.write_bytes(path.read_bytes() + thumbnail)
    (tmp_path / "in/b.jpg").write_bytes(thumbnail[:900])
    row, _ = table("in", "--redact", "out", "--max-detections", 1, "--tiles", "1x1", status=1)

    [(name, data)] = files("out").items()
    with PIL.Image.open("out/a.jpg") as copy:
        assert (name, [marker for marker, _ in copy.applist]) == ("a.jpg", ["APP0", "COM"])
    assert (b"home" in data, data.count(b"\xff\xd8")) == (False, 1)
    x1, y1, x2, y2 = map(round, row["detections"][0]["box"])
    before, after = pixels(path)[::-1, ::-1], pixels("out/a.jpg")
    assert abs(np.diff(after[y1:y2, x1:x2])).max() < 10 < abs(np.diff(before[y1:y2, x1:x2])).max()
    assert (abs(after - before) < 10).mean() > 0.5


def test_redaction_does_not_stop_at_the_models_limit(table, photo):
    flags = photo("a.jpg"), "--min-score", 0.001, "--nms", "per_class", "--tiles", "1x1"
    [capped], [whole] = table(*flags), table(*flags, "--redact", "out")
    assert len(whole["detections"]) > len(capped["detections"])


@pytest.mark.parametrize("other", ["--draw ./out", "--crops out/faces"])
def test_redacted_copies_get_a_folder_of_their_own(detect, photo, other):
    assert "own" in detect(photo("a.jpg"), "--redact", "out", *other.split(), status=2).stderr


@pytest.mark.parametrize("flag", ["--draw", "--crops"])
def test_redacted_copies_and_other_pictures_never_mix_whichever_came_first(detect, photo, flag):
    for first, second in (flag, "--redact"), ("--redact", flag):
        for _ in range(2):
            detect(photo("a.jpg"), first, folder := f"pub{first}")
        before = files(folder)
        for name in ("a.jpg", photo("b.jpg", 1)):
            assert "redacted cop" in detect(name, second, folder, status=1).stderr
        assert files(folder) == before


def test_a_drawing_that_a_killed_run_left_counts_too(detect, photo):
    detect(photo("a.jpg"), "--draw", "pub")
    Path("pub/a.jpg").rename("pub/.partial-0")
    assert "not a redacted copy" in detect("a.jpg", "--redact", "pub", status=1).stderr


def test_redacted_copies_are_not_saved_among_photos(detect, photo):
    photo("in/a.png"), photo("pub/deep/a.png")
    for folder in ("in", "pub"):
        assert "a.png is not a redacted copy" in detect("in", "--redact", folder, status=1).stderr


@pytest.mark.parametrize("flag", ["--draw", "--crops", "--redact"])
def test_a_url_is_no_folder_for_pictures(detect, photo, flag):
    assert "not a URL" in detect(photo("a.jpg"), flag, "s3://bucket/pub", status=2).stderr
    assert list(files(".")) == ["a.jpg"]


def test_a_photo_with_more_to_hide_than_the_limit_gets_no_copy(detect, photo):
    flags = "--redact", "out", "--min-score", 0, "--iou-threshold", 1
    assert "more to hide" in detect(photo("a.jpg"), *flags, status=1).stderr
    assert files("out") == {}


def test_a_members_name_leads_nowhere_else(detect, photo, tmp_path):
    data = photo("a.jpg").read_bytes()
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for name in ("../../up.jpg", f"{tmp_path}/absolute.jpg"):
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    detect("a.tar", "--draw", "out")
    assert sorted(files("out")) == ["a.tar/_/_/up.jpg", f"a.tar{tmp_path}/absolute.jpg"]
