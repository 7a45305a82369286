"""Copies BlazeFace out of MediaPipe, and records the faces that MediaPipe finds with it."""

import json
import shutil
import sys
from pathlib import Path

import mediapipe
import numpy as np
from PIL import Image, ImageOps

photos, out = map(Path, sys.argv[1:])
model = "modules/face_detection/face_detection_short_range.tflite"
shutil.copyfile(Path(mediapipe.__file__).parent / model, out / "blazeface.tflite")

faces = {}
with mediapipe.solutions.face_detection.FaceDetection(model_selection=0) as detector:
    for path in sorted(photos.glob("*.jpg")):
        pixels = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
        faces[path.name] = []
        for face in detector.process(pixels).detections or ():
            box = face.location_data.relative_bounding_box
            corners = box.xmin, box.ymin, box.xmin + box.width, box.ymin + box.height
            faces[path.name].append([*corners, face.score[0]])
(out / "blazeface.json").write_text(json.dumps(faces))
