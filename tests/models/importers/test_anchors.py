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
        ("0,5;0,5;0,1;0,1", "four numbers a row, with a point for decimals"),
        ("0.5 0.5 nan 0.1", "four numbers a row"),
        ("", "four numbers a row"),
        ('{"layers": [{"min_sizes": [9]}]}', "needs `grid` or `step`"),
        ('{"layers": [{"min_size": [9], "step": 8}]}', "unknown field `min_size`"),
        ('{"layers": [{"min_sizes": [9], "grid": 19}]}', "layers[0].grid"),
        ('{"layers": [{"min_sizes": [9], "grid": [4000, 4000]}]}', "finer than the input"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(text, cause, tmp_path):
    (tmp_path / "anchors").write_text(text)
    with pytest.raises(SetupError) as error:
        read_anchors(tmp_path / "anchors", 300, 300)
    assert cause in str(error.value)
