"""Each source in its own runtime, with none of ssdserve's code.

A reference takes a photo's RGB pixels and gives rows of x1, y1, x2, y2 (in 0 to 1), score and
score column.
"""

import numpy as np
import onnxruntime
import pytest


def resized(pixels, width, height):
    return pytest.importorskip("cv2").resize(pixels, (width, height))


def rows(boxes, scores, columns):
    return np.column_stack([np.reshape(boxes, (-1, 4)), scores, columns]).astype(np.float64)


def litert(path, background=True):
    """Float inputs are normalised to -1 to 1; quantised ones take the pixels."""
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(str(path))
    interpreter.allocate_tensors()
    (entry,) = interpreter.get_input_details()
    _, height, width, _ = entry["shape"]
    operators = interpreter._get_ops_details()
    (last,) = (each for each in operators if each["op_name"] == "TFLite_Detection_PostProcess")

    def run(pixels):
        if entry["dtype"] == np.float32:
            image = resized(np.float32(pixels), width, height) / 127.5 - 1
        else:
            image = resized(pixels, width, height).astype(int) + np.iinfo(entry["dtype"]).min
        interpreter.set_tensor(entry["index"], image[None].astype(entry["dtype"]))
        interpreter.invoke()
        boxes, classes, scores, count = (interpreter.get_tensor(at)[0] for at in last["outputs"])
        return rows(boxes[:, [1, 0, 3, 2]], scores, classes + background)[: int(count)]

    return run


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def uncut_export(path):
    """A file of the TensorFlow Object Detection API, with its resize and its NMS."""
    model = session(path)
    names = [each.name for each in model.get_outputs()]
    suffix = ":0" if names[0].endswith(":0") else ""
    wanted = [f"detection_{part}{suffix}" for part in ("boxes", "scores", "classes")]

    def run(pixels):
        boxes, scores, ids = model.run(wanted, {model.get_inputs()[0].name: pixels[None]})
        return rows(boxes[0][:, [1, 0, 3, 2]], scores[0], ids[0])

    return run


def ultraface(path):
    """As its publisher's `detect_imgs_onnx.py`: the best 200 over 0.7, and NMS at 0.3."""
    model = session(path)

    def run(pixels):
        image = (resized(pixels, 320, 240).astype(np.float32) - 127) / 128
        scores, boxes = model.run(["scores", "boxes"], {"input": image.transpose(2, 0, 1)[None]})
        return per_class_nms(boxes[0], scores[0], min_score=0.7, iou=0.3, candidates=200)

    return run


def per_class_nms(boxes, scores, min_score, iou, candidates=None):
    """OpenCV's NMS on each score column but the first."""
    nms = pytest.importorskip("cv2").dnn.NMSBoxes
    sized = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).tolist()
    found = []
    for column in range(1, scores.shape[1]):
        kept = list(nms(sized, scores[:, column].tolist(), min_score, iou, top_k=candidates or 0))
        found.append(rows(boxes[kept], scores[kept, column], [column] * len(kept)))
    return np.concatenate(found)


def torchvision(model):
    import torch

    @torch.no_grad()
    def run(pixels):
        (found,) = model([torch.tensor(pixels).permute(2, 0, 1) / 255])
        boxes = found["boxes"].numpy() / np.tile(pixels.shape[1::-1], 2)
        return rows(boxes, found["scores"].numpy(), found["labels"].numpy())

    return run
