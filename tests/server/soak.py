"""Mixed traffic whose every reply is checked against its own image's known result."""

import asyncio
import random
import time
from collections import Counter
from dataclasses import dataclass

import grpc
import numpy as np
from PIL import Image

from ssdserve import Security
from ssdserve.errors import CODE_TRAILER
from ssdserve.proto import detector_pb2 as pb
from tests.server.boxes import MIN_SCORE, unmatched, wire_rows
from tests.server.rig import PATIENCE
from tests.support import image_files as files

_SERVICE = "ssdserve.v1.Detector"
_SCORE = 0.02  # fp16 scores may vary with the size of the batch


@dataclass
class Case:
    image: pb.Image
    weight: float  # how often it is sent
    known: pb.Result | None = None


def cases_from(pictures, sides, min_score):
    """One case a picture, each in another size, encoding and set of options; and bad files."""
    encodings = [
        (10, files.saved),
        (10, lambda p: files.saved(p, quality=92, subsampling=0)),
        (5, lambda p: files.saved(p, subsampling=1, restart_marker_rows=1)),
        (5, lambda p: files.turned_jpeg(p, 6)),
        (5, lambda p: files.saved(p.convert("L"), optimize=True)),
        (1, lambda p: files.saved(p, progressive=True)),
        (1, lambda p: files.saved(p)[:-2]),  # flagged by the kernels, whole for Pillow
        (1, lambda p: files.saved(p, "WEBP", method=0)),
        (1, lambda p: p),
    ]
    half = {"name": "half", "box": {"x1": 0.5, "x2": 1, "y2": 1}}
    whole = {"name": "whole", "box": {"x2": 1, "y2": 1}}
    framings = [{}, {}, {"flip_horizontal": True}, {}, {"regions": {"regions": [half, whole]}}]
    # With no suppression, rounding can move a box across the threshold and no more.
    every_box = {"min_score": min_score, "iou_threshold": 1, "max_detections": 1000}
    cases = []
    for index, picture in enumerate(pictures):
        side = sides[index % len(sides)]
        picture = picture.resize((side + index, side * 3 // 4), Image.Resampling.BILINEAR)
        weight, encode = encodings[index % len(encodings)]
        image = pb.Image(options=every_box | framings[index % len(framings)])
        if isinstance(content := encode(picture), bytes):
            image.encoded = content
        else:
            image.raw.width, image.raw.height = picture.size
            image.raw.data, image.raw.format = picture.tobytes(), pb.PIXEL_FORMAT_RGB
        cases.append(Case(image, weight * min(1, (sides[1] / side) ** 2)))
    bad = [data for data, _, _ in files.bad_files(files.picture()).values() if len(data) < 20_000]
    share = 0.08 * sum(case.weight for case in cases) / len(bad)
    cases += [Case(pb.Image(encoded=data), share) for data in bad]
    for index, case in enumerate(cases):
        case.image.id = str(index)
    return cases


def agrees(result, known, min_score):
    if (result.id, result.width, result.height) != (known.id, known.width, known.height):
        return False
    if result.WhichOneof("outcome") != known.WhichOneof("outcome") or result.error != known.error:
        return False
    return same_boxes(result, known, min_score)


def same_boxes(result, known, min_score):
    def in_shares(of):
        found = wire_rows(of) / np.array([1, 1, *[of.width or 1, of.height or 1] * 2])
        found[:, 1] += MIN_SCORE - min_score
        return found

    return not len(unmatched(in_shares(result), in_shares(known), 0.02, _SCORE))


class Traffic:
    """Closed-loop callers. A refused request is sent again, so each must be answered in the end."""

    def __init__(self, address, cases, min_score, most_images):
        self.totals, self.faults = Counter(), []
        self.outages = []  # [start, end]; the end is infinite while it lasts
        self.stopping = False
        self._address, self._cases, self._min_score = address, cases, min_score
        self._most_images = most_images
        self._right = [{case.known.SerializeToString()} for case in cases]
        self._serialised = [pb.DetectRequest(images=[c.image]).SerializeToString() for c in cases]
        self._weights = np.cumsum([case.weight for case in cases]).tolist()

    async def run(self, callers):
        """Every fourth caller uses a stream."""
        kinds = [self._unary, self._unary, self._unary, self._streaming]
        await asyncio.gather(*(self._call(kinds[n % 4], n) for n in range(callers)))

    async def _call(self, kind, seed):
        async with Security().aio_channel(self._address) as channel:
            chance = random.Random(seed)
            while not self.stopping:
                try:
                    await kind(channel, chance)
                except grpc.aio.AioRpcError as error:
                    self._fault("missing", f"a stream ended in {error.code()}: {error.details()}")

    def _request(self, chance):
        count = chance.choice((1, 1, 2, chance.randint(1, self._most_images)))
        chosen = chance.choices(range(len(self._cases)), cum_weights=self._weights, k=count)
        name = f"{chance.getrandbits(64):x}"
        parts = (
            pb.DetectRequest(id=name).SerializeToString(),
            *(self._serialised[i] for i in chosen),
        )
        return name, chosen, b"".join(parts)

    async def _unary(self, channel, chance):
        detect = channel.unary_unary(f"/{_SERVICE}/Detect", None, pb.DetectResponse.FromString)
        name, chosen, payload = self._request(chance)
        fate, first = chance.random(), time.monotonic()
        while (sent := time.monotonic()) < first + PATIENCE:
            call = detect(payload, timeout=chance.uniform(0.001, 0.01) if fate < 0.04 else PATIENCE)
            if fate > 0.94:
                await asyncio.sleep(chance.uniform(0, 0.01))
                if call.cancel():
                    self.totals["cancelled"] += 1
                    return
            try:
                self._check(await call, name, chosen)
                return
            except grpc.aio.AioRpcError as error:
                if fate < 0.04 and error.code().name in ("DEADLINE_EXCEEDED", "CANCELLED"):
                    self.totals["expired on purpose"] += 1
                    return
                code = dict(error.trailing_metadata() or ()).get(CODE_TRAILER, error.code().name)
                if not await self._may_retry(code, error.details(), sent):
                    return
        self._fault("missing", f"request {name} was refused for {PATIENCE} s")

    async def _streaming(self, channel, chance):
        method = f"/{_SERVICE}/DetectStream"
        stream = channel.stream_stream(method, None, pb.DetectResponse.FromString)
        waiting, first = [self._request(chance) for _ in range(6)], time.monotonic()
        leave_after = chance.randrange(5) if chance.random() < 0.1 else None
        while waiting and (sent := time.monotonic()) < first + PATIENCE:
            call = stream(iter([payload for *_, payload in waiting]), timeout=PATIENCE)
            refused = []
            for place, (name, chosen, payload) in enumerate(waiting):
                if place == leave_after:
                    call.cancel()
                    self.totals["cancelled"] += len(waiting) - place
                    return
                if (reply := await call.read()) is grpc.aio.EOF:
                    self._fault("missing", f"the stream ended before request {name}")
                    return
                if not (reply.HasField("error") and reply.id == name):
                    self._check(reply, name, chosen)
                elif await self._may_retry(reply.error.code, reply.error.message, sent):
                    refused.append((name, chosen, payload))
            if await call.read() is not grpc.aio.EOF:
                self._fault("wrong", "a reply to no request")
            waiting = refused
        if waiting:
            self._fault("missing", f"a stream's requests were refused for {PATIENCE} s")

    async def _may_retry(self, code, message, sent):
        if code == "overloaded" or (
            code == "unavailable" and any(sent < e for _, e in self.outages)
        ):
            self.totals[f"sent again, {code}"] += 1
            await asyncio.sleep(0.05)
            return True
        self._fault("missing", f"{code}: {message}")
        return False

    def _check(self, reply, name, chosen):
        self.totals["requests"] += 1
        if (reply.id, len(reply.results)) != (name, len(chosen)):
            self._fault("wrong", f"{name} of {len(chosen)} got {reply.id} of {len(reply.results)}")
            return
        for index, result in zip(chosen, reply.results, strict=True):
            known, body = self._cases[index].known, result.SerializeToString()
            if body not in self._right[index]:
                if not agrees(result, known, self._min_score):
                    self._fault("wrong", f"case {index}: {str(result)[:300]}")
                    continue
                if len(self._right[index]) < 64:
                    self._right[index].add(body)
            self.totals["bad files named" if known.HasField("error") else "images right"] += 1

    def _fault(self, kind, text):
        self.totals[kind] += 1
        self.faults += [text][: 10 - len(self.faults)]
