"""The CPU back end against LiteRT's TFLite_Detection_PostProcess, in a model of that op alone."""

import flatbuffers
import numpy as np
import pytest
from flatbuffers import flexbuffers

from ssdserve.models.multibox.cpu import detect
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.schema.model_spec import HeadSpec
from tests.models.multibox.cases import UNCLIPPED, make_rule, random_anchors

schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")


def table(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


def post_process(inputs, **options):
    shapes = [array.shape for array in inputs] + [()] * 4
    ins, outs = [0, 1, 2], [3, 4, 5, 6]
    packed = list(flexbuffers.Dumps(options))
    graph = table(
        schema.SubGraphT,
        tensors=[table(schema.TensorT, shape=list(shape), name="t") for shape in shapes],
        inputs=ins,
        outputs=outs,
        operators=[table(schema.OperatorT, inputs=ins, outputs=outs, customOptions=packed)],
    )
    code = table(
        schema.OperatorCodeT,
        builtinCode=schema.BuiltinOperator.CUSTOM,
        deprecatedBuiltinCode=schema.BuiltinOperator.CUSTOM,
        customCode="TFLite_Detection_PostProcess",
    )
    model = table(
        schema.ModelT,
        version=3,
        operatorCodes=[code],
        subgraphs=[graph],
        buffers=[schema.BufferT()],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = litert.Interpreter(model_content=bytes(builder.Output()))
    interpreter.allocate_tensors()
    for index, array in zip(ins, inputs, strict=True):
        interpreter.set_tensor(index, np.ascontiguousarray(array))
    interpreter.invoke()
    boxes, classes, scores, count = (interpreter.get_tensor(index)[0] for index in outs)
    return boxes[: int(count)], classes[: int(count)], scores[: int(count)]


@pytest.mark.parametrize("regular", [False, True], ids=["fast", "regular"])
@pytest.mark.parametrize(
    ("threshold", "iou", "limit", "class_limit"),
    [(0.0, 0.6, 10, 100), (0.3, 0.3, 300, 100), (0.9, 0.5, 100, 4), (0.01, 0.1, 1000, 20)],
)
def test_agnostic_and_per_class_are_its_two_modes(regular, threshold, iou, limit, class_limit):
    rng = np.random.default_rng(limit)
    anchors = random_anchors(rng, 800)
    boxes = rng.normal(0, 1, (800, 4)).astype(np.float32)
    scores = (rng.permutation(800 * 8).reshape(800, 8) / 6400).astype(np.float32)

    their_boxes, their_classes, their_scores = post_process(
        [boxes[None], scores[None], anchors[:, [1, 0, 3, 2]]],
        max_detections=limit,
        max_classes_per_detection=1,
        detections_per_class=class_limit,
        use_regular_nms=regular,
        nms_score_threshold=threshold,
        nms_iou_threshold=iou,
        num_classes=7,
        x_scale=10.0,
        y_scale=8.0,
        w_scale=5.0,
        h_scale=4.0,
    )
    head = HeadSpec(
        "none", order="yx", variances=(0.1, 0.125, 0.2, 0.25), max_per_class=class_limit
    )
    rule = make_rule(Nms.PER_CLASS if regular else Nms.AGNOSTIC, limit, iou=iou, window=UNCLIPPED)
    found = detect(head, anchors, boxes, scores, rule, np.float32([np.inf] + [threshold] * 7))

    assert len(found) >= 10
    assert (found["column"] - 1).tolist() == their_classes.tolist()
    np.testing.assert_array_equal(found["score"], their_scores)
    np.testing.assert_allclose(found["box"], their_boxes[:, [1, 0, 3, 2]], atol=1e-6)
