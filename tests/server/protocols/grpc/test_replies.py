"""Both forms of a reply hold the same results, and the plain form is what protobuf would write."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from ssdserve import DetectError, ErrorCode, ResultBatch
from ssdserve.client.messages import results_of
from ssdserve.proto import detector_pb2 as pb
from ssdserve.schema.rows import Classes, Place, row_dtype
from ssdserve.server.frontend.call import Reply, Timing
from ssdserve.server.protocols.grpc.replies import response_of
from tests.server.rig import JPEG

MODEL = SimpleNamespace(manifest=SimpleNamespace(name="m"), version="7")
# Some of these hold the bytes that the blank detections use as marks.
NAMES = "", "cat", "100%b %s", "\0\0?%", "é" * 200


def random_results(seed, classes=None):
    chooser, numbers = random.Random(seed), np.random.default_rng(seed)
    classes = classes or Classes((name, chooser.choice([0, 37, -1, 1 << 30])) for name in NAMES)
    counts = [chooser.choice([0, 0, 1, 3]) for _ in range(chooser.randrange(6))]
    rows = np.zeros(sum(counts), row_dtype(chooser.choice([0, 0, 1, 17])))
    for name in {"box", "score", "keypoints"} & {*rows.dtype.names}:
        rows[name] = numbers.choice([0, 1, 0.3, 1234.5], rows[name].shape)
    rows["column"] = numbers.integers(len(classes.pairs), size=len(rows))
    failed = [i for i, count in enumerate(counts) if not count and chooser.random() < 0.5]
    sizes = numbers.integers(1, 70_000, (len(counts), 2), np.int32)
    sizes[failed] = 0
    places = [Place(chooser.choice([None, "r%"]), NAMES[1 : chooser.randrange(6)]) for _ in rows]
    return ResultBatch(
        [chooser.choice(NAMES) for _ in counts],
        sizes,
        np.cumsum([0, *counts]),
        rows,
        classes,
        [("m", "7")] * len(counts),
        {index: DetectError(ErrorCode.CORRUPT_IMAGE, f"é{index}") for index in failed},
        {index for index, count in enumerate(counts) if count == 1},
        places if seed % 2 else (),
    )


def reply_of(results, packed):
    return pb.DetectResponse.FromString(response_of("id", packed, Reply(MODEL, results, Timing())))


def by_protobuf(result):
    if result.error:
        return pb.Result(id=result.id, error=result.error.to_dict())
    found = [
        pb.Detection(
            label=each.label,
            class_id=each.class_id,
            score=each.score,
            box=each.box._asdict(),
            region=each.region,
            keypoints=[point._asdict() for point in each.keypoints],
            zones=each.zones,
        )
        for each in result.detections
    ]
    facts = {name: getattr(result, name) for name in ("id", "width", "height", "partial")}
    return pb.Result(**facts, detections={"detections": found})


def test_both_forms_hold_the_results():
    for seed in range(300):
        results = random_results(seed)
        plain, packed = reply_of(results, False), reply_of(results, True)
        assert list(plain.results) == list(map(by_protobuf, results))
        assert not plain.HasField("packed") and packed.HasField("packed") and not packed.results
        for reply in (plain, packed):
            assert results_of(reply, results.ids).to_dicts() == results.to_dicts()


def test_a_few_detections_do_not_bring_thousands_of_labels():
    results = random_results(0, Classes((f"class {n}", n) for n in range(5000)))
    assert reply_of(results, True) == reply_of(results, False)


@pytest.mark.parametrize("field", ["sizes", "offsets", "rows", "row_places"])
def test_packed_results_that_do_not_fit_are_an_error(field):
    results = next(each for each in map(random_results, range(1, 99, 2)) if len(each.rows) > 1)
    reply = reply_of(results, True)
    setattr(reply.packed, field, getattr(reply.packed, field)[:-4])
    with pytest.raises(DetectError, match="do not fit"):
        results_of(reply, results.ids)


def test_a_server_packs_only_when_asked(cpu):
    plain, packed = (cpu.send(JPEG, b"", packed=each).result() for each in (False, True))
    assert len(plain.results) == 2 and not packed.results
    assert results_of(packed, "ab").to_dicts() == results_of(plain, "ab").to_dicts()
