"""A PyTorch module as an ONNX graph."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from ssdserve.models.bundle import INPUT
from ssdserve.models.importers import graph


class BoxesAndLogits(torch.nn.Module):
    """A `transformers` detector as a function of the image alone."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.model(pixel_values=images)
        return outputs.pred_boxes, outputs.logits


class _FixedInterpolation(torch.overrides.TorchFunctionMode):
    """Traces an antialiased resize as a constant, since the exporter has no operator for it.

    Vision transformers fit their position embeddings to the input in that way.
    """

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if function is torch.nn.functional.interpolate and (options or {}).get("antialias"):
            return torch.from_numpy(result.detach().numpy())
        return result


def to_onnx(
    module: torch.nn.Module, image: torch.Tensor, outputs: Sequence[str]
) -> onnx.ModelProto:
    """Traced on one image, so the graph takes only that shape."""
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad(), _FixedInterpolation():
        warnings.simplefilter("ignore")  # about tracing, and about the exporter's age
        torch.onnx.export(
            module.eval(),
            (image,),
            file,
            input_names=[INPUT],
            output_names=outputs,
            opset_version=graph.OPSET,
            dynamo=False,
        )
    return onnx.load_model_from_string(file.getvalue())
