"""Records a runtime's own answers beside a model, for tests that run where it is not installed.

An answer is a row of x1, y1, x2, y2 (in 0 to 1), score, score column, and any keypoints.
"""

import json

import numpy as np
from PIL import Image


def pictures():
    """Coloured blocks, by name. The tests' `pictures` fixture makes the same."""
    random = np.random.default_rng(0)
    for number in range(8):
        blocks = Image.fromarray(random.integers(0, 256, (9, 11, 3), np.uint8))
        size = 90 + 23 * number, 170 - 11 * number
        yield f"{number}.png", np.asarray(blocks.resize(size, Image.Resampling.NEAREST))


def planar(pixels, size, mean=0.0, std=1.0, bgr=False):
    """`mean` is as R, G, B."""
    import cv2

    image = (cv2.resize(np.float32(pixels), size) - mean) / std
    return np.float32(image[..., :: -1 if bgr else 1].transpose(2, 0, 1)[None]).copy()


def detection_output(rows, first_label=0):
    rows = rows.reshape(-1, 7)
    rows = rows[np.logical_and.accumulate(rows[:, 0] >= 0)]
    return np.column_stack([rows[:, 3:], rows[:, 2], rows[:, 1] + first_label])


def record(path, images, run, least=0.25):
    answers = {
        name: [np.float64(row).round(4).tolist() for row in run(pixels) if row[4] >= least]
        for name, pixels in images
    }
    path.write_text(json.dumps(answers, separators=(",", ":")) + "\n")
    print(path.name, sum(row[4] > 0.5 for rows in answers.values() for row in rows), "over 0.5")
