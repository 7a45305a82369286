"""The kernels against the CPU back end."""

from dataclasses import replace

import numpy as np
import pytest

from ssdserve.models.multibox.descriptors import RULE, Nms
from ssdserve.schema.model_spec import HeadSpec
from ssdserve.schema.rows import row_dtype
from tests.models.multibox.cases import (
    Case,
    assert_same,
    extended_case,
    make_rule,
    random_anchors,
    random_case,
)
from tests.support.launch_check import check_launchable

pytestmark = pytest.mark.kernels

POISON = 0xA5


def on_gpu(case, padding=0):
    """`padding` more numbers follow each row of the heads, as in a network's aligned output."""
    import cupy

    from ssdserve.models.multibox.gpu import Multibox

    def padded(head):
        wide = np.pad(head, [(0, 1), (0, padding), (0, padding)], constant_values=9)
        return cupy.asarray(wide)[:, : head.shape[1], : head.shape[2]]

    count, _, columns = case.scores.shape
    stride = int(case.rules["max_detections"].max())
    dtype = row_dtype(case.head.keypoints)
    multibox = Multibox(case.head, case.anchors, columns, count + 1)
    boxes, scores = padded(case.boxes), padded(case.scores)
    arrays = (
        cupy.asarray(case.rules.view(np.uint8)),
        cupy.asarray(case.thresholds),
        cupy.asarray(np.full((count, stride * dtype.itemsize), POISON, np.uint8)),
        cupy.asarray(np.full(count, -1, np.int32)),
    )
    stream = cupy.cuda.Stream()
    multibox.run(boxes, scores, count, *(array.data.ptr for array in arrays), stride, stream)
    stream.synchronize()
    rows, counts = arrays[2].get().view(dtype), arrays[3].get()
    for row, found in zip(rows, counts, strict=True):
        assert (row[found:].view(np.uint8) == POISON).all()
    return [row[:found] for row, found in zip(rows, counts, strict=True)]


def check(case, padding=0):
    expected = case.on_cpu()
    for ours, theirs in zip(on_gpu(case, padding), expected, strict=True):
        assert_same(ours, theirs)
    return [len(found) for found in expected]


def rules_of_every_mode(**settings):
    return np.array([make_rule(mode, **settings) for mode in Nms], RULE.dtype)


SHAPES = [(1, 1), (37, 2), (70, 5), (300, 1), (290, 3), (9, 91), (5, 200)]


@pytest.mark.parametrize("seed", range(21))
def test_random_cases(seed):
    check(random_case(seed, *SHAPES[seed % len(SHAPES)]), padding=seed % 2 * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 120))
def test_random_cases_of_real_size(seed):
    shape = [(1917, 91), (4420, 2), (896, 1), (8732, 21)][seed % 4]
    check(random_case(seed, *shape, inputs=8), padding=seed % 5)


@pytest.mark.parametrize("seed", range(20))
def test_random_cases_of_format_2(seed):
    check(extended_case(seed, *SHAPES[1 + seed % 6]), padding=seed % 2 * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 130))
def test_random_cases_of_format_2_of_real_size(seed):
    shape = [(3549, 80), (2100, 1), (896, 1), (16800, 2), (1917, 91), (8400, 3), (2100, 80)][
        seed % 7
    ]
    check(extended_case(seed, *shape, inputs=8), padding=seed % 5)


def test_the_float32_kernels_launch_on_every_architecture():
    from ssdserve.models.multibox.gpu import programs

    for program in programs(4, True):
        check_launchable(program.source, (75, 120))


def uniform_case(anchors, columns, rules, threshold, scores=None):
    """Every score is one half, unless given."""
    rng = np.random.default_rng(0)
    shape = (len(rules), anchors, columns)
    return Case(
        HeadSpec("sigmoid"),
        random_anchors(rng, anchors),
        rng.normal(0, 1, (len(rules), anchors, 4)).astype(np.float16),
        np.zeros(shape, np.float16) if scores is None else scores,
        rules,
        np.full((len(rules), columns), threshold, np.float32),
    )


def test_nothing_passes():
    assert check(uniform_case(50, 3, rules_of_every_mode(), threshold=0.6)) == [0] * 4


def test_everything_passes_and_ties():
    rules = rules_of_every_mode(max_detections=1000, iou=0.3)
    assert min(check(uniform_case(270, 3, rules, threshold=0.5))) > 20


def test_the_worst_candidate_is_reached_behind_many_duplicates():
    case = uniform_case(600, 1, rules_of_every_mode(), threshold=0.1)
    boxes = np.tile(np.float32([0, 0, 0.5, 0.5]), (4, 600, 1))
    boxes[:, -1] += 0.5
    assert check(replace(case, head=HeadSpec("sigmoid", "corners"), boxes=boxes)) == [2] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("tied", [False, True])
def test_the_largest_head_with_everything_passing(tied):
    rules = rules_of_every_mode(max_detections=1000, iou=0.3)
    levels = np.random.default_rng(1).integers(-512, 256, (4, 100_000, 91), np.int16)
    scores = None if tied else (levels / np.float32(64)).astype(np.float16)
    assert check(uniform_case(100_000, 91, rules, 0, scores))[0] == 1000


def test_refuses_what_it_has_no_room_for():
    from ssdserve.errors import SetupError
    from ssdserve.models.multibox.gpu import Multibox

    with pytest.raises(SetupError, match="70,000 classes"):
        Multibox(HeadSpec("none"), np.zeros((1, 4)), 70_000, 1)
    with pytest.raises(ValueError, match="at most 1024"):
        on_gpu(uniform_case(1, 1, rules_of_every_mode(max_detections=1025), 0))
