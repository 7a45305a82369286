"""Shares out a batch's tiles, intervals, groups and chunks among its scans and components."""

from struct import Struct

import numpy as np

from ssdserve.preprocess.descriptors import PICTURE
from ssdserve.preprocess.jpeg.record import GROUP_PIXELS, GROUPS, JPEG

_SETS_AT, _PICTURE_AT = (dict(JPEG.dtype.fields or {})[key][1] for key in ("table_sets", "picture"))
_unpack_sets_and_work = Struct("13i").unpack_from
_pack_firsts = Struct("16i").pack
_PLANES = Struct("3Q")  # a Picture's first field


class WorkOffsets:
    def __init__(self, records: np.ndarray) -> None:
        self._records = records
        self._firsts = np.zeros((4, 3 * len(records) + 1), np.int32)
        records["work"].transpose(1, 0, 2).reshape(4, -1).cumsum(1, out=self._firsts[:, 1:])
        self.firsts = self._firsts.tobytes()
        self.table_sets = int(records["table_sets"].max())
        self.totals: list[int] = self._firsts[:, -1].tolist()

    def pictures_at(self, planes: int) -> tuple[np.ndarray, np.ndarray]:
        """The pictures, and the bytes of each one's planes."""
        pictures = self._records["picture"].copy()
        edges = self._firsts[GROUPS, ::3].astype(np.uint64) * GROUP_PIXELS
        pictures[:, :3] += edges[:-1, None] + planes
        return pictures.view(PICTURE.dtype)[:, 0], (edges[1:] - edges[:-1]).view(np.int64)


class SingleWorkOffsets:
    """The same for one image, whose caller is waiting: each NumPy call takes microseconds."""

    def __init__(self, record: bytes) -> None:
        self._picture = bytearray(record[_PICTURE_AT : _PICTURE_AT + PICTURE.size])
        work = iter(_unpack_sets_and_work(record, _SETS_AT))
        self.table_sets = next(work)
        firsts: list[int] = []
        for first, second, third in zip(work, work, work, strict=True):
            firsts += 0, first, first + second, first + second + third
        self.firsts = _pack_firsts(*firsts)
        self.totals = firsts[3::4]

    def pictures_at(self, planes: int) -> tuple[np.ndarray, np.ndarray]:
        _, second, third = _PLANES.unpack_from(self._picture)
        _PLANES.pack_into(self._picture, 0, planes, planes + second, planes + third)
        sizes = np.array([self.totals[GROUPS] * GROUP_PIXELS], np.int64)
        return np.frombuffer(self._picture, PICTURE.dtype), sizes
