"""The peers of a network alone: ONNX Runtime, and torch.compile where the architecture is known.

Each is built in a process of its own, and its steps are named by their batch size.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from PIL import Image

from ssdserve.errors import SetupError
from ssdserve.gpu.kernels import Stream
from ssdserve.models.bundle.manifest import Manifest
from ssdserve.models.bundle.store import load_bundle
from ssdserve.models.engines.choice import GpuRunner, run_from_host
from ssdserve.models.engines.onnxruntime.cuda import OnnxRuntimeRunner
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.bench.baselines.best import BATCH, VARIANTS
from ssdserve.scripts.bench.baselines.pool import Steps

# By batch size: a step is this many runs back to back, and then a wait for the GPU.
RUNS_A_STEP = {BATCH: 8, 1: 50}
Peer = tuple[str, Sequence[int], Callable[[], Steps]]  # its name, its batch sizes and its builder


def peers_of(path: Path, manifest: Manifest, photos: Sequence[Path]) -> Iterator[Peer]:
    for variant, fuse in VARIANTS.items():
        yield f"ONNX Runtime {variant}", [BATCH, 1], partial(_onnx_runtime, path, fuse, photos)
    if name := _architecture(manifest):
        for batch in (BATCH, 1):
            yield "torch.compile", [batch], partial(_compiled, name, manifest.input, photos, batch)


def steps_of(runner: GpuRunner, spec: InputSpec, photos: Sequence[Path], stream: Stream) -> Steps:
    if not np.isfinite(run_from_host(runner, _inputs(photos, spec, BATCH), stream)[1]).all():
        raise SetupError(f"the {runner.engine} engine's scores overflow")
    return {
        str(batch): partial(_step, partial(runner.run, batch), batch, stream.synchronize)
        for batch in RUNS_A_STEP
    }


def _architecture(manifest: Manifest) -> str | None:
    """A bundle has no torch module, but one that is named as a seeded network has that one's."""
    if not find_spec("transformers") or not find_spec("torchvision"):
        return None
    from ssdserve.scripts.data.seeded import NAMES

    name = {"detr_resnet50": "detr_r50"}.get(manifest.name, manifest.name)
    return name if name in NAMES else None


def _onnx_runtime(path: Path, fuse_bias: bool, photos: Sequence[Path]) -> Steps:
    bundle, stream = load_bundle(path), cupy.cuda.Stream(non_blocking=True)
    runner = OnnxRuntimeRunner(bundle, np.float16, stream, BATCH, fuse_bias)
    runner.plan(1)
    return steps_of(runner, bundle.manifest.input, photos, stream)


def _compiled(name: str, spec: InputSpec, photos: Sequence[Path], batch: int) -> Steps:
    """In fp16 and channels last, with cuDNN's best plans, as a CUDA graph."""
    import torch

    from ssdserve.scripts.data.seeded import seeded_module

    os.environ["TRANSFORMERS_DISABLE_TORCH_CHECK"] = "1"  # they wait for the GPU
    torch.backends.cudnn.benchmark = True
    with torch.device("cuda"):
        module: Any = seeded_module(name)
    torch.set_grad_enabled(False)
    module = module.eval().cuda().half().to(memory_format=torch.channels_last)
    images = torch.tensor(_inputs(photos, spec, batch), dtype=torch.half, device="cuda")
    images = images.contiguous(memory_format=torch.channels_last)
    module(images)  # or the anchors that it keeps would make it compile twice
    compiled = torch.compile(module, mode="reduce-overhead", dynamic=False)

    def run() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        compiled(images)

    step = partial(_step, run, batch, torch.cuda.synchronize)
    step()  # compiles, warms up and captures
    torch.cuda.empty_cache()
    return {str(batch): step}


def _step(run: Callable[[], object], batch: int, wait: Callable[[], object]) -> None:
    for _ in range(RUNS_A_STEP[batch]):
        run()
    wait()


def _inputs(photos: Sequence[Path], spec: InputSpec, count: int) -> np.ndarray:
    """Real photos, because tensor cores run faster on zeros."""
    pictures = []
    for index in range(count):
        with Image.open(photos[index % len(photos)]) as photo:
            size = spec.width, spec.height
            pictures.append(
                np.asarray(photo.convert("RGB").resize(size, Image.Resampling.BILINEAR))
            )
    levels: np.ndarray = (np.stack(pictures) - spec.mean) / spec.std
    return levels.transpose(0, 3, 1, 2)
