"""A small seeded model with MediaPipe's metadata, and MediaPipe's answers.

It is made of FOLDER/raw.tflite, which `tiny_tflite(raw=True)` gives.

python mediapipe_models.py FOLDER
"""

import sys
from pathlib import Path

import mediapipe
import numpy as np
from mediapipe.tasks.python import BaseOptions, vision
from mediapipe.tasks.python.metadata.metadata_writers import (
    metadata_info,
    metadata_writer,
    object_detector,
)
from recording import pictures, record


def main(out):
    # Away from the edges, where MediaPipe moves a box rather than clip it.
    anchors = [
        object_detector.FixedAnchor(
            0.3 + 0.6 * x / columns, 0.3 + 0.6 * y / rows, 1 / columns, 1 / rows
        )
        for rows, columns in ((8, 10), (4, 5))
        for y, x in np.ndindex(rows, columns)
    ]
    labels = metadata_writer.Labels().add(["ant", "bee", "cow"])
    labels.add(["Ameise", "Biene", "Kuh"], "de")
    writer = object_detector.MetadataWriter.create_for_models_without_nms(
        bytearray((out / "raw.tflite").read_bytes()),
        [120.0],
        [110.0],
        labels,
        object_detector.SsdAnchorsOptions(object_detector.FixedAnchorsSchema(anchors)),
        object_detector.TensorsDecodingOptions(3, 100, 4, 0, 0, 2, 10, 8, 5, 4, True, True),
        metadata_info.RawDetectionOutputTensorsOrder.LOCATION_SCORE,
    )
    path = out / "model_maker.tflite"
    path.write_bytes(writer.populate()[0])
    options = vision.ObjectDetectorOptions(BaseOptions(str(path)), score_threshold=0.45)
    with vision.ObjectDetector.create_from_options(options) as detector:

        def run(pixels):
            # It answers in whole pixels, so it gets a large picture.
            large = np.ascontiguousarray(pixels.repeat(8, 0).repeat(8, 1))
            image = mediapipe.Image(mediapipe.ImageFormat.SRGB, large)
            for found in detector.detect(image).detections:
                box, best = found.bounding_box, found.categories[0]
                x, y = box.origin_x, box.origin_y
                corners = np.divide([x, y, x + box.width, y + box.height], large.shape[1::-1] * 2)
                yield [*corners, best.score, "abc".index(best.category_name[0])]

        record(path.with_suffix(".json"), pictures(), run)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
