"""Reads a detector that `transformers` saved, from a folder or from the Hugging Face Hub."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers

from ssdserve.errors import SetupError
from ssdserve.models.importers.heads import find_heads
from ssdserve.models.importers.labels.files import LabelFile
from ssdserve.models.importers.pytorch.export import BoxesAndLogits, to_onnx
from ssdserve.models.importers.settings import HEAD_FLAGS, ImportSettings, Triple
from ssdserve.models.importers.source import (
    Found,
    Reference,
    RunSource,
    Source,
    SourceNetwork,
    check_input_size,
    not_a_detector,
)
from ssdserve.schema.model_spec import NO_NMS, Defaults, Filter, ResizeSpec

_FILTERS: dict[int, Filter] = {0: "nearest", 1: "lanczos3", 2: "linear", 3: "cubic"}  # Pillow's
_MOST_LEVELS = 2  # between a typical pixel of the processor's and the bundle's


def read_transformers(name: str, revision: str | None, settings: ImportSettings) -> Source:
    """`name` is a folder, or OWNER/NAME on the Hub."""
    settings.refuse("its files tell that", *HEAD_FLAGS, "graph", "mean", "std", "bgr")
    settings.refuse("its files tell that", "fit", "fill", "placement")
    model, processor = _load(name, revision)
    (width, height), notes = _input_size(processor, settings)
    check_input_size(width, height)
    blank = torch.zeros(1, 3, height, width)
    mean, std = _normalisation(processor)
    resize = _resize(processor, mean, padded=_is_padded(model, processor, blank))
    try:
        network = to_onnx(BoxesAndLogits(model), blank, ["pred_boxes", "logits"])
    except (RuntimeError, ValueError, AttributeError) as error:
        cause = str(error).partition("\n")[0]
        raise SetupError(f"cannot trace {name} at {width}×{height}: {cause}") from error
    activation, defaults = _scoring(model, processor, blank)
    size = {"size": {"height": height, "width": width}, "do_pad": False}
    start = partial(_start, model, processor, size if resize.fit == "stretch" else {})
    stated = SourceNetwork(
        kind=f"transformers {model.config.model_type}",
        model=network,
        reference=Reference("transformers", start, defaults),
        head={"activation": activation},
        mean=mean,
        std=std,
        bgr=False,
        resize=resize,
        defaults=defaults,
        labels=_labels(model.config),
        notes=notes,
    )
    return find_heads(stated, settings)


def _load(name: str, revision: str | None) -> tuple[Any, Any]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    where: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **where)
        if type(config) not in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise not_a_detector(f"transformers has no object detector for a {config.model_type}")
        processor = transformers.AutoImageProcessor.from_pretrained(name, **where)
        model, loading = transformers.AutoModelForObjectDetection.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
            **where,
        )
    except SetupError:
        raise
    except Exception as error:  # the Hub, safetensors and transformers share no narrower base
        if "trust_remote_code" in str(error):
            raise SetupError(
                f"{name} needs code of its own, which an import never runs. "
                "Export it to ONNX, and import that."
            ) from error
        raise SetupError(f"transformers cannot load {name}: {error}") from error
    if missing := sorted(loading["missing_keys"]):  # transformers would make them up
        raise SetupError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if not hasattr(processor, "post_process_object_detection"):
        raise not_a_detector(f"its {type(processor).__name__} gives no boxes")
    return model.eval(), processor


def _input_size(
    processor: Any, settings: ImportSettings
) -> tuple[tuple[int, int], tuple[str, ...]]:
    size = _sides(processor, "size")
    if settings.size:
        return settings.size, ()
    for prefix in ("", "max_"):
        if f"{prefix}width" in size:
            return (size[f"{prefix}width"], size[f"{prefix}height"]), ()
    side = size.get("shortest_edge") or size["longest_edge"]
    note = (
        f"Its processor gives each photo a size of its own. A bundle has one, so photos are "
        f"stretched to {side}×{side}; --size sets another, such as your cameras' shape."
    )
    return (side, side), (note,)


def _sides(processor: Any, name: str) -> dict[str, int]:
    return {key: side for key, side in dict(getattr(processor, name, None) or {}).items() if side}


def _normalisation(processor: Any) -> tuple[Triple, Triple]:
    unit = 1 / processor.rescale_factor if processor.do_rescale else 1
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (np.broadcast_to(each, 3) * unit for each in given)
    return tuple(mean.round(4).tolist()), tuple(std.round(4).tolist())


@torch.no_grad()
def _is_padded(model: Any, processor: Any, blank: torch.Tensor) -> bool:
    """Whether it was trained on photos that are padded to its input, and sees the padding.

    A model that masks its padding would take ours for part of the photo, so its photos are
    stretched.
    """
    size, padded = _sides(processor, "size"), _sides(processor, "pad_size")
    fitted = size.get("max_height"), size.get("max_width")
    padded_to = padded.get("height"), padded.get("width")
    if not (processor.do_pad and fitted == padded_to == blank.shape[2:]):
        return False
    mask = torch.ones_like(blank[:, 0], dtype=torch.int64)
    mask[:, mask.shape[1] // 2 :] = 0
    noise = torch.rand(blank.shape, generator=torch.Generator().manual_seed(0))
    return torch.equal(model(noise).pred_boxes, model(noise, pixel_mask=mask).pred_boxes)


def _resize(processor: Any, mean: Triple, padded: bool) -> ResizeSpec:
    if (method := _FILTERS.get(int(processor.resample))) is None:
        raise SetupError(f"its processor resizes with Pillow's filter {processor.resample}")
    if not padded:
        return ResizeSpec(method, antialias=True)
    red, green, blue = map(round, mean)  # it pads the normalised photo with zeros
    return ResizeSpec(method, True, fit="letterbox", fill=(red, green, blue), placement="top_left")


def _labels(config: Any) -> LabelFile:
    names = {int(number): name for number, name in config.id2label.items()}
    return LabelFile("its config.json", dict(sorted(names.items())), numbered=True)


@torch.no_grad()
def _scoring(model: Any, processor: Any, blank: torch.Tensor) -> tuple[str, Defaults]:
    """From what its processor makes of equal logits: under a softmax, none passes one half."""
    outputs = model(pixel_values=blank)
    equal = SimpleNamespace(logits=torch.ones_like(outputs.logits), pred_boxes=outputs.pred_boxes)
    scores = _detections(processor, equal).scores
    if scores.max() > 0.6:
        return "sigmoid", Defaults(0.0, len(scores), NO_NMS, "per_class")
    return "softmax", Defaults(0.0, len(scores), NO_NMS, "best_class")


def _detections(processor: Any, outputs: Any) -> Found:
    (found,) = processor.post_process_object_detection(outputs, 0.0, target_sizes=[(1, 1)])
    return Found(*(found[part].numpy() for part in ("boxes", "scores", "labels")))


def _start(model: Any, processor: Any, resizing: dict[str, Any]) -> RunSource:
    """The processor vouches for the bundle's input, and the model then gets that very input.

    The processor rounds its pixels, which is enough to move the boxes of queries that find nothing.
    """
    std = np.reshape(_normalisation(processor)[1], (3, 1, 1))

    @torch.no_grad()
    def run(photo: np.ndarray, image: np.ndarray) -> Found:
        picture = torch.tensor(photo.transpose(2, 0, 1).copy())
        (theirs,) = processor(picture, input_data_format="channels_first", **resizing).pixel_values
        theirs = np.asarray(theirs)
        if theirs.shape != image.shape or np.median(np.abs(theirs - image) * std) > _MOST_LEVELS:
            raise SetupError(f"its {type(processor).__name__} treats photos as a bundle cannot")
        return _detections(processor, model(pixel_values=torch.tensor(image[None])))

    return run
