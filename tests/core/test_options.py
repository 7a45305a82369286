"""Options mean the same however they are spelt, and whatever was asked before."""

from dataclasses import fields

import numpy as np
import pytest

from ssdserve import DetectError, Options
from ssdserve.proto import detector_pb2 as pb
from ssdserve.proto.options import options_from, options_message

EVERY = {
    "min_score": (0.25, "0.25"),
    "max_detections": (5, "5"),
    "iou_threshold": (0.5, ".5"),
    "labels": (["a", "b c"], "a, b c"),
    "nms": ("agnostic", "agnostic"),
    "force_suppress": (False, "false"),
    "nms_topk": (-1, "-1"),
    "label_min_scores": ({"a": 0.75}, '{"a": 0.75}'),
    "flip_horizontal": (True, "TRUE"),
    "flip_vertical": (False, "0"),
    "regions": ({"door": (0, 0.25, 0.5, 1)}, '{"door": [0, 0.25, 0.5, 1]}'),
    "tiles": ((2, 3, 0.25), "2x3:0.25"),
    "allow_partial": (True, "1"),
    "zones": ({"door": [(0, 0), (1, 0), (0, 0.5)]}, '{"door": [0, 0, 1, 0, 0, 0.5]}'),
    "ignore": ([[(0, 0), (1, 0), (0, 0.5)]], "0,0,1,0,0,0.5"),
}


def test_every_option_survives_text_and_the_wire():
    assert (
        {f.name for f in fields(Options)} == set(pb.Options.DESCRIPTOR.fields_by_name) == {*EVERY}
    )
    options = Options.of({name: value for name, (value, _) in EVERY.items()})
    assert Options.of({name: text for name, (_, text) in EVERY.items()}, text=True) == options
    assert (
        options_from(pb.Options.FromString(options_message(options).SerializeToString())) == options
    )


@pytest.mark.parametrize("value", [5, 5.0, np.int64(5), np.float32(5)])
def test_equal_numbers_are_stored_alike(value):
    assert repr(Options(max_detections=value).max_detections) == "5"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("flip_horizontal", "false"),
        ("allow_partial", 2),
        ("max_detections", 5.5),
        ("max_detections", True),
        ("max_detections", 10**400),
        ("min_score", "0.5"),
        ("min_score", float("nan")),
        ("labels", [1]),
        ("labels", ["\ud800"]),
        ("nms", ["agnostic"]),
        ("tiles", "2x2"),
        ("regions", {"door": (0, 1)}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(DetectError, match=name):
        Options.of({name: value})
