"""For the tests of both forms of the Open Inference Protocol."""

import json

import numpy as np


def padded(files):
    rows = np.zeros((len(files), max(map(len, files))), np.uint8)
    for row, file in zip(rows, files, strict=True):
        row[: len(file)] = np.frombuffer(file, np.uint8)
    return rows


def assert_same(answer, results):
    def texts(name):
        return [t.decode() if isinstance(t, bytes) else t for t in answer.as_numpy(name)[index]]

    assert len(answer.as_numpy("counts")) >= len(results)
    for index, result in enumerate(results):
        found, count = result.detections, answer.as_numpy("counts")[index]
        assert count == len(found) > 0
        for name, expected, padding in [
            ("boxes", result.boxes, 0),
            ("scores", result.scores, 0),
            ("classes", result.class_ids, -1),
            ("keypoints", np.float32([each.keypoints for each in found]).reshape(count, -1, 2), 0),
        ]:
            row = answer.as_numpy(name)[index]
            np.testing.assert_array_equal(row[:count], expected)
            assert (row[count:] == padding).all()
        rest = [""] * (len(row) - count)
        assert texts("labels") == result.labels + rest
        assert texts("regions") == [each.region or "" for each in found] + rest
        zones = [tuple(json.loads(text or "[]")) for text in texts("zones")]
        assert zones == [each.zones for each in found] + [()] * len(rest)
        assert tuple(answer.as_numpy("sizes")[index]) == (result.width, result.height)
