"""What `decode` returns, filled in as pictures are decoded."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from ssdserve.gpu.kernels import Stream
from ssdserve.gpu.workspace import Workspace
from ssdserve.preprocess.decoding.batch_form import BatchForm
from ssdserve.preprocess.descriptors import VIEW
from ssdserve.preprocess.network_input.gpu import write_inputs
from ssdserve.preprocess.network_input.rgb import write_rgb
from ssdserve.preprocess.network_input.views import Rect, upright_size, view_record
from ssdserve.schema.model_spec import InputSpec, ResizeSpec


class Results:
    """Make and fill it with the caller's stream current."""

    def __init__(self, form: BatchForm | None, count: int) -> None:
        self._form = form
        self.arrays: Any = [None] * count
        if form is not None:
            self.arrays, self._rows = form.allocate(cupy.empty, count)

    def write(
        self,
        indexes: np.ndarray,
        pictures: np.ndarray,
        orientations: np.ndarray,
        workspace: Workspace,
        stream: Stream,
    ) -> None:
        sizes = np.stack([pictures["width"], pictures["height"]], axis=1)
        if self._form is not None:
            views = self._form.views(indexes, sizes, orientations)
            write_inputs(self._form.spec, pictures, views, self._rows, workspace, stream, indexes)
            return
        addresses = []
        each = zip(indexes.tolist(), sizes.tolist(), orientations.tolist(), strict=True)
        for number, (index, (width, height), orientation) in enumerate(each):
            width, height = upright_size(width, height, orientation)
            self.arrays[index] = array = cupy.empty((height, width, 3), np.uint8)
            if orientation == 1:
                addresses.append(array.data.ptr)
                continue
            spec = InputSpec(width, height, (0, 0, 0), (1, 1, 1), ResizeSpec("nearest"))
            whole = Rect(0, 0, width, height)
            view = view_record((width, height), orientation, whole, (False, False), whole)
            views = np.frombuffer(view, VIEW.dtype)
            write_inputs(spec, pictures[number:], views, array[None], workspace, stream)
        if addresses:
            write_rgb(pictures[orientations == 1], np.array(addresses), workspace, stream)

    def blank(self, indexes: list[int], stream: Stream) -> None:
        """For bad files, of which the kernels may have written something."""
        for index in indexes:
            if self._form is None:
                self.arrays[index] = None
            else:
                row = self.arrays[index]
                runtime.memsetAsync(row.data.ptr, 0, row.nbytes, stream.ptr)
                stream.synchronize()
