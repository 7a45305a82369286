"""What a skilled user assembles from stock parts, in process, with no RPC in front.

nvJPEG through torchvision, bilinear `interpolate`, ONNX Runtime (fp16, NHWC, IOBinding, a CUDA
graph), batched box decoding and one NMS call, all on one stream; the boxes end on the host.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.io import ImageReadMode, decode_jpeg

from ssdserve.errors import SetupError
from ssdserve.models.bundle import BOXES, INPUT, SCORES, Bundle
from ssdserve.models.engines.onnxruntime.half import to_half
from ssdserve.models.multibox.descriptors import Nms
from ssdserve.scripts.bench.baselines.torchvision_nms import TorchvisionDetector
from ssdserve.scripts.bench.workloads import IOU_THRESHOLD, MIN_SCORE

_PROVIDER = "CUDAExecutionProvider"


class StockNetwork:
    """Reads `.images` and writes `.boxes` and `.scores`, on torch's current stream."""

    def __init__(self, bundle: Bundle, batch: int, fuse_conv_bias: bool) -> None:
        spec, anchors = bundle.manifest.input, len(bundle.anchors)
        zeros = partial(torch.zeros, dtype=torch.float16, device="cuda")
        self.images = zeros((batch, 3, spec.height, spec.width))
        self.boxes = zeros((batch, anchors, 4))
        self.scores = zeros((batch, anchors, len(bundle.manifest.classes)))

        onnxruntime.preload_dlls()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        provider = {
            "user_compute_stream": str(torch.cuda.current_stream().cuda_stream),
            "enable_cuda_graph": "1",
            "prefer_nhwc": "1",
            "fuse_conv_bias": str(int(fuse_conv_bias)),
        }
        self._session = onnxruntime.InferenceSession(
            to_half(bundle.network), options, [(_PROVIDER, provider)], enable_fallback=False
        )
        if self._session.get_providers()[0] != _PROVIDER:
            raise SetupError("ONNX Runtime cannot load its CUDA provider")
        self._binding = self._session.io_binding()
        for bind, name, tensor in (
            (self._binding.bind_input, INPUT, self.images),
            (self._binding.bind_output, BOXES, self.boxes),
            (self._binding.bind_output, SCORES, self.scores),
        ):
            bind(name, "cuda", 0, np.float16, tuple(tensor.shape), tensor.data_ptr())
        self._options = onnxruntime.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self.run()  # captures the graph
        torch.cuda.synchronize()

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding, self._options)


class StockPipeline:
    def __init__(self, bundle: Bundle, network: StockNetwork) -> None:
        manifest, images = bundle.manifest, network.images
        self._network, self._device = network, images.device
        self._mean = images.new_tensor(manifest.input.mean).view(3, 1, 1)
        self._std = images.new_tensor(manifest.input.std).view(3, 1, 1)
        thresholds = np.array([MIN_SCORE if c else np.inf for c in manifest.classes], np.float32)
        limit = manifest.defaults.max_detections
        self._detector = TorchvisionDetector(
            bundle, Nms.AGNOSTIC, thresholds, IOU_THRESHOLD, limit, str(self._device)
        )

    @torch.inference_mode()
    def detect(self, files: list[Tensor]) -> list[Tensor]:
        """The image, score column, score and corners of every box."""
        network = self._network
        size = network.images.shape[2:]
        pictures = decode_jpeg(files, mode=ImageReadMode.RGB, device=self._device)
        if len(pictures) > 1 and len({picture.shape for picture in pictures}) == 1:
            pictures = [torch.stack(pictures)]  # a camera's frames resize in one call
        else:
            pictures = [picture[None] for picture in pictures]
        resized = [interpolate(each.half(), size, mode="bilinear") for each in pictures]
        joined = resized[0] if len(resized) == 1 else torch.cat(resized)
        torch.div(joined.sub_(self._mean), self._std, out=network.images)
        network.run()
        found = self._detector.detect(network.boxes, network.scores, top_k=0, calls=1)
        return [tensor.cpu() for tensor in found]


def batches_of(photos: Sequence[Path], batch: int) -> Iterator[list[Tensor]]:
    """The photos in memory, cycled without end."""
    files = itertools.cycle([torch.from_numpy(np.fromfile(path, np.uint8)) for path in photos])
    while True:
        yield list(itertools.islice(files, batch))
