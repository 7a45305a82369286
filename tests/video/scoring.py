"""Ground truth, generated traffic, and the scores of a tracker's output against them.

A sequence has an entry for each frame: {id: box} for truth and tracks, and (boxes, scores) for a
detector's output.
"""

from collections import Counter

import numpy as np
from scipy.optimize import linear_sum_assignment

from ssdserve.video.tracking import TRACK_SCORE, Tracker
from tests.support.material import shared


def mot_rows(name):
    """Each frame's rows of a MOTChallenge file, as id, box and the seventh column."""
    rows = np.loadtxt(shared(f"tracking/{name}.txt"), delimiter=",")
    rows[:, 4:6] += rows[:, 2:4]
    return [rows[rows[:, 0] == n, 1:7].tolist() for n in range(1, int(rows[:, 0].max()) + 1)]


def mot_truth(name):
    return [{id: box for id, *box, counts in rows if counts} for rows in mot_rows(name)]


def mot_detections(name):
    frames = [sorted(rows, key=lambda row: -row[5]) for rows in mot_rows(f"{name}_detections")]
    return [([row[1:5] for row in rows], [row[5] for row in rows]) for rows in frames]


def tracked(detections, fps):
    tracker, frames = Tracker(TRACK_SCORE), []
    for n, (boxes, scores) in enumerate(detections):
        ids = tracker.update(boxes, scores, [0] * len(boxes), n / fps)
        frames.append({id: box for id, box in zip(ids, boxes, strict=True) if id})
    return frames


def iou(a, b):
    common = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return common / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - common)


def idf1(truth, tracks):
    """In percent, as Ristani and others define it, with boxes matched at an IoU of 0.5."""
    together = Counter(
        (person, id)
        for people, found in zip(truth, tracks, strict=True)
        for person, wanted in people.items()
        for id, box in found.items()
        if iou(wanted, box) >= 0.5
    )
    people, ids = (sorted({pair[side] for pair in together}) for side in (0, 1))
    table = np.array([[together[person, id] for id in ids] for person in people])
    best = table[linear_sum_assignment(table, maximize=True)].sum()
    return 200 * best / sum(map(len, [*truth, *tracks]))


def count_ids(tracks):
    return len(set().union(*tracks))


def traffic(seed, fps, lengths_a_second, seconds=40):
    """Cars of 150×60 on a road of two lanes, seen from the side through a frame 1920 wide. They
    follow each other by two or three seconds. Gives the truth, and boxes that jitter and miss."""
    random, cars = np.random.default_rng(seed), []
    for y, way in ((500, 1), (580, -1)):
        for start in random.uniform(2, 3, seconds // 3).cumsum():
            speed = way * 150 * lengths_a_second * random.uniform(0.95, 1.05)
            cars.append((start, y, speed, 150 * random.uniform(0.85, 1.15)))
    truth, detections = [], []
    for time in np.arange(0, seconds, 1 / fps):
        truth.append({})
        for id, (start, y, speed, length) in enumerate(cars):
            x = (-length if speed > 0 else 1920) + speed * (time - start)
            if min(x + length, 1920) - max(x, 0) > length / 2:
                truth[-1][id] = [max(x, 0), y, min(x + length, 1920), y + 0.4 * length]
        seen = [box for box in truth[-1].values() if random.random() > 0.05]
        detections.append(([random.normal(box, 2).tolist() for box in seen], [0.9] * len(seen)))
    return truth, detections
