"""Results made by hand."""

import numpy as np

from ssdserve import ResultBatch
from ssdserve.schema.rows import Classes, Place, row_dtype


def result_of(id="", width=0, height=0, detections=(), partial=False, model="", version=""):
    return batch_of(id, width, height, detections, partial, model, version)[0]


def batch_of(id="", width=0, height=0, detections=(), partial=False, model="", version=""):
    """A batch of one image, to be joined with others."""
    pairs = list(dict.fromkeys((found.label, found.class_id) for found in detections))
    points = len(detections[0].keypoints) if detections else 0
    rows = [
        (f.box, f.score, pairs.index((f.label, f.class_id)), 0, *[f.keypoints] * bool(points))
        for f in detections
    ]
    places = [Place(found.region, found.zones) for found in detections]
    return ResultBatch(
        [id],
        np.array([(width, height)], np.int32),
        np.array([0, len(rows)]),
        np.array(rows, row_dtype(points)),
        Classes(pairs),
        [(model, version)],
        partial={0} if partial else (),
        places=places if any(map(any, places)) else (),
    )
