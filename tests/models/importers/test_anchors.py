"""Anchors from tables and from prior-box specifications."""

import json

import numpy as np
import pytest

from ssdserve.errors import SetupError
from ssdserve.models.importers.anchors import read_anchors
from tests.support.tiny_model import tiny_bundle

CENTRES = tiny_bundle().anchors.astype(np.float64)
CORNERS = np.hstack([CENTRES[:, :2] - CENTRES[:, 2:] / 2, CENTRES[:, :2] + CENTRES[:, 2:] / 2])
PIXELS, Y_FIRST = [320, 240, 320, 240], [1, 0, 3, 2]


@pytest.mark.parametrize(
    ("table", "form"),
    [
        (CENTRES, "cx, cy, w, h in 0 to 1"),
        (CENTRES[:, Y_FIRST], "cy, cx, h, w in 0 to 1"),
        (CORNERS * PIXELS, "x1, y1, x2, y2 in pixels"),
        ((CORNERS * PIXELS)[:, Y_FIRST], "y1, x1, y2, x2 in pixels"),
    ],
)
def test_a_table_in_any_convention_and_file_format(table, form, tmp_path):
    np.save(tmp_path / "a.npy", table[None])
    np.savetxt(tmp_path / "a.txt", table)
    np.savetxt(
        tmp_path / "a.csv", table, "%f", ";", "\r\n", "a;b;c;d", comments="", encoding="utf-8-sig"
    )
    (tmp_path / "a.json").write_text(json.dumps(table.tolist()))
    for path in tmp_path.iterdir():
        anchors, reading = read_anchors(path, 320, 240)
        np.testing.assert_allclose(anchors, CENTRES, atol=1e-5)
        assert reading == f"rows of {form}"


@pytest.mark.parametrize("separator", [",", ", ", ";", "\t", " ", "|"])
@pytest.mark.parametrize(
    ("heading", "table"),
    [
        ("w h cx cy", CENTRES[:, [2, 3, 0, 1]]),
        ("CX CY H W", CENTRES[:, [0, 1, 3, 2]]),
        ('"Height" "x_center" "CentreY" "width(px)"', (CENTRES * PIXELS)[:, [3, 0, 1, 2]]),
        ("#xmin xmax ymin ymax", CORNERS[:, [0, 2, 1, 3]]),
        ("y1 x1 y0 x0", CORNERS[:, ::-1]),
        ("left top w h", np.hstack([CORNERS[:, :2], CENTRES[:, 2:]])),
        ("id h w y x", np.column_stack([np.arange(len(CENTRES)), CENTRES[:, ::-1]])),
        ("0 1 2 3", CENTRES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_heading_decides_the_columns(heading, table, separator, tmp_path):
    heading = heading.replace(" ", separator)
    np.savetxt(tmp_path / "a.csv", table, "%f", separator, header=heading, comments="")
    np.testing.assert_allclose(read_anchors(tmp_path / "a.csv", 320, 240)[0], CENTRES, atol=1e-5)


@pytest.mark.parametrize("separator", ";\t")
def test_decimal_commas(separator, tmp_path):
    text = "w h cx cy\n0,125 0,25 0,5 1\n".replace(" ", separator)
    (tmp_path / "a.csv").write_text(text)
    assert read_anchors(tmp_path / "a.csv", 320, 240)[0].tolist() == [[0.5, 1, 0.125, 0.25]]


def test_json_objects_name_their_columns(tmp_path):
    rows = [{"h": h, "w": w, "cx": x, "cy": y} for x, y, w, h in CENTRES.tolist()]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    np.testing.assert_allclose(read_anchors(tmp_path / "a.json", 320, 240)[0], CENTRES)


def test_a_specification_runs_row_column_shape(tmp_path):
    layer = {"grid": [3, 2], "min_sizes": [60], "max_sizes": [150], "aspect_ratios": [4]}
    (tmp_path / "p.json").write_text(json.dumps({"layers": [layer]}))
    anchors, _ = read_anchors(tmp_path / "p.json", 300, 200)
    side = (60 * 150) ** 0.5
    expected = [
        (x, y, *shape)
        for y in (50, 150)
        for x in (50, 150, 250)
        for shape in ((60, 60), (side, side), (120, 30), (30, 120))
    ]
    np.testing.assert_allclose(anchors * [300, 200, 300, 200], expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cx;cy;w;h\n1,225;75;30;60", "row 2 has '1,225' in column 1"),
        ("0.5 0.5 nan 0.1", "four numbers a row"),
        ("My anchors,,,\n\ncx,cy,w,h\n.5,.5,.1,.1", "row 1, 'My anchors,,,', is a title"),
        ("\nMy anchors\n.5,.5,.1,.1", "row 2: 'My, anchors' does not name the columns"),
        ("cx,cy,w,hoehe\n.5,.5,.1,.1", "row 1: 'cx, cy, w, hoehe' does not name"),
        ("cx,cy,w,h\n.5,.5,.1,.1\n.5,,.1,.1", "row 3 has nothing in column 2"),
        (".5\t.5\t.1\t\n.5\t.5\t.1\t.1", "row 1 has nothing in column 4"),
        ("x1,y1,x2,y2\n.5,.5,.1,.1", "anchor 1 has no width"),
        ("", "four numbers a row"),
        ('{"layers": [{"min_sizes": [9]}]}', "needs `grid` or `step`"),
        ('{"layers": [{"min_size": [9], "step": 8}]}', "unknown field `min_size`"),
        ('{"layers": [{"min_sizes": [9], "grid": 19}]}', "layers[0].grid"),
        ('{"layers": [{"min_sizes": [9], "grid": [4000, 4000]}]}', "finer than the input"),
        (
            json.dumps({"layers": [{"step": 1, "min_sizes": [9] * 50, "aspect_ratios": [2] * 50}]}),
            "454,500,000 anchors, far more than the model has",
        ),
    ],
)
def test_a_file_that_cannot_be_used_says_why(text, cause, tmp_path):
    (tmp_path / "anchors").write_text(text)
    with pytest.raises(SetupError) as error:
        read_anchors(tmp_path / "anchors", 300, 300)
    assert cause in str(error.value)
