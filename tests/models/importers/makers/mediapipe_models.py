"""MediaPipe's answers: for a small seeded model with its metadata in FOLDER, or with MATERIAL for
its own face, palm and pose detectors, which are copied there.

    python mediapipe_models.py FOLDER [MATERIAL]

The small model is made of FOLDER/raw.tflite, which `tiny_tflite(raw=True)` gives.
"""

import shutil
import sys
from pathlib import Path

import mediapipe
import numpy as np
from google.protobuf import text_format
from mediapipe.framework import calculator_pb2
from mediapipe.python.solution_base import SolutionBase
from mediapipe.tasks.python import BaseOptions, vision
from mediapipe.tasks.python.metadata.metadata_writers import (
    metadata_info,
    metadata_writer,
    object_detector,
)
from PIL import Image, ImageOps
from recording import photos, pictures, record

MODULES = Path(mediapipe.__file__).parent / "modules"
DETECTORS = {
    "blazeface": ("face_detection_short_range", "FaceDetectionShortRangeCpu"),
    "face_full": ("face_detection_full_range_sparse", "FaceDetectionFullRangeCpu"),
    "palm": ("palm_detection_full", "PalmDetectionCpu"),
    "pose": ("pose_detection", "PoseDetectionCpu"),
}
SIDES = {"blazeface": 128, "pose": 224}


def square(pixels, side):
    return np.asarray(ImageOps.fit(Image.fromarray(pixels), (side, side)))


def small(out):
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


def full_size(out, material):
    for name, (file, calculator) in DETECTORS.items():
        shutil.copyfile(next(MODULES.glob(f"*/{file}.tflite")), out / f"{name}.tflite")
        side = 'input_side_packet: "MODEL_COMPLEXITY:size"' * (name == "palm")
        config = f"""input_stream: "image" output_stream: "found"
            {side.replace("MODEL_COMPLEXITY:", "")}
            node {{ calculator: "{calculator}" {side}
                input_stream: "IMAGE:image" output_stream: "DETECTIONS:found" }}"""
        graph = text_format.Parse(config, calculator_pb2.CalculatorGraphConfig())
        with SolutionBase(
            graph_config=graph, side_inputs={"size": 1} if side else None
        ) as solution:

            def run(pixels, solution=solution):
                for found in solution.process({"image": pixels}).found or ():
                    box = found.location_data.relative_bounding_box
                    corners = box.xmin, box.ymin, box.xmin + box.width, box.ymin + box.height
                    points = [(each.x, each.y) for each in found.location_data.relative_keypoints]
                    yield [*corners, found.score[0], 0, *np.ravel(points)]

            images, side = list(photos(material / "coco/images", None)), SIDES.get(name, 192)
            record(out / f"{name}.json", images, run)
            fitted = ((file, square(pixels, side)) for file, pixels in images)
            record(out / f"{name}_fitted.json", fitted, run)


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    (full_size if folders[1:] else small)(*folders)
