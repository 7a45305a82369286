"""Published detectors with seeded weights, for benchmarks and tests that cannot download them.

    python -m ssdserve.scripts.data.seeded FOLDER [NAME]...

Their boxes mean nothing, but their layers, and so their speed, are those of the trained models.
The transformers need torch and transformers, the YOLOs need ultralytics, and none needs a network.
"""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import torch

from ssdserve.models.bundle import Bundle
from ssdserve.models.bundle.store import save_bundle
from ssdserve.models.importers import ImportSettings, import_model
from ssdserve.models.importers.settings import IMAGENET_LEVELS, UNIT_LEVELS, Triple
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.accuracy.import_check import network_input, sample_pictures

YOLOS = "yolov8n", "yolo11n", "yolo11s", "yolo12n", "yolo26n", "yolo26s"

_HGNET_B0 = {
    "model_type": "hgnet_v2",
    "hidden_sizes": [64, 256, 512, 1024],
    "stem_channels": [3, 16, 16],
    "stage_in_channels": [16, 64, 256, 512],
    "stage_mid_channels": [16, 32, 64, 128],
    "stage_out_channels": [64, 256, 512, 1024],
    "stage_num_blocks": [1, 1, 2, 1],
    "stage_numb_of_layers": [3, 3, 3, 3],
    "use_learnable_affine_block": True,
}
_HYBRID = {"decoder_layers": 3, "freeze_backbone_batch_norms": False, "num_labels": 80}
# For each: its model type in transformers, the side of its input, and its configuration.
TRANSFORMERS: dict[str, tuple[str, int, dict[str, Any]]] = {
    "dfine_n": (
        "d_fine",
        640,
        {
            **_HYBRID,
            "backbone_config": {**_HGNET_B0, "out_indices": [3, 4]},
            "encoder_in_channels": [512, 1024],
            "feat_strides": [16, 32],
            "encoder_hidden_dim": 128,
            "encoder_ffn_dim": 512,
            "encode_proj_layers": [1],
            "hidden_expansion": 0.34,
            "depth_mult": 0.5,
            "d_model": 128,
            "decoder_in_channels": [128, 128],
            "decoder_ffn_dim": 512,
            "num_feature_levels": 2,
            "decoder_n_points": [6, 6],
        },
    ),
    "dfine_s": (
        "d_fine",
        640,
        {
            **_HYBRID,
            "backbone_config": {**_HGNET_B0, "out_indices": [2, 3, 4]},
            "encoder_in_channels": [256, 512, 1024],
            "hidden_expansion": 0.5,
            "depth_mult": 0.34,
            "decoder_n_points": [3, 6, 3],
        },
    ),
    "rtdetrv2_r18": (
        "rt_detr_v2",
        640,
        {
            **_HYBRID,
            "backbone_config": {
                "model_type": "rt_detr_resnet",
                "layer_type": "basic",
                "depths": [2, 2, 2, 2],
                "hidden_sizes": [64, 128, 256, 512],
                "out_indices": [2, 3, 4],
            },
            "encoder_in_channels": [128, 256, 512],
            "hidden_expansion": 0.5,
        },
    ),
    "rfdetr_nano": (
        "rf_detr",
        384,
        {
            "backbone_config": {
                "model_type": "rf_detr_dinov2",
                "hidden_size": 384,
                "num_attention_heads": 6,
                "image_size": 384,
                "patch_size": 16,
                "num_windows": 2,
                "out_indices": [3, 6, 9, 12],
            },
            "decoder_layers": 2,
            "decoder_n_points": 2,
            "num_labels": 91,
        },
    ),
    "detr_r50": (
        "detr",
        800,
        {"backbone_config": {"model_type": "resnet", "out_indices": [4]}, "num_labels": 91},
    ),
}


def seeded_bundle(name: str) -> Bundle:
    """Of one of TRANSFORMERS or YOLOS."""
    with TemporaryDirectory() as scratch:
        if name in YOLOS:
            source = Path(seeded_yolo(name, Path(scratch)).export(format="onnx", simplify=False))
        else:
            source = save_transformer(Path(scratch), *TRANSFORMERS[name])
        return import_model(source, ImportSettings(name=name))


def seeded_transformer(model_type: str, side: int, options: dict[str, Any]) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    for layer in model.modules():
        # Some layers start at zero, and an export or an engine might then leave them out.
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            torch.nn.init.normal_(layer.weight, std=0.02)
    _calibrate(model, lambda images: model(pixel_values=images), side, _levels_of(model_type))
    return model


def save_transformer(folder: Path, model_type: str, side: int, options: dict[str, Any]) -> Path:
    """As `save_pretrained` leaves a trained model."""
    import transformers

    seeded_transformer(model_type, side, options).save_pretrained(folder)
    kind = {"detr": "Detr", "rf_detr": "RfDetr"}.get(model_type, "RTDetr")
    processor = getattr(transformers, f"{kind}ImageProcessor")
    processor(size={"height": side, "width": side}).save_pretrained(folder)
    return folder


def seeded_yolo(name: str, folder: Path, side: int = 640) -> Any:
    """An `ultralytics.YOLO`, whose exports go to `folder`."""
    # Offline, Ultralytics sends no analytics and installs nothing.
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo = YOLO(f"{name}.yaml")
    _calibrate(yolo.model.eval(), yolo.model, side, UNIT_LEVELS)
    yolo.model.pt_path = str(folder / f"{name}.pt")
    return yolo


def _levels_of(model_type: str) -> tuple[Triple, Triple]:
    return IMAGENET_LEVELS if model_type in ("detr", "rf_detr") else UNIT_LEVELS


@torch.no_grad()
def _calibrate(
    model: torch.nn.Module, run: Callable[..., Any], side: int, levels: tuple[Triple, Triple]
) -> None:
    """Sets each batch norm's statistics from pictures, which keeps the values in fp16's range."""

    def measure(norm: Any, inputs: tuple[torch.Tensor]) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        variances = inputs[0].var((0, 2, 3))
        norm.running_var.copy_(variances.clamp(min=0.1 * variances.mean()))

    norms = [each for each in model.modules() if hasattr(each, "running_var")]
    hooks = [norm.register_forward_pre_hook(measure) for norm in norms]
    spec = InputSpec(side, side, *levels)
    run(torch.tensor(np.stack([network_input(spec, each) for each in sample_pictures()][:3])))
    for hook in hooks:
        hook.remove()


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice([*TRANSFORMERS, *YOLOS]))
def main(folder: Path, names: tuple[str, ...]) -> None:
    """Write a bundle of each of NAMES, or of every transformer, in FOLDER."""
    for name in names or TRANSFORMERS:
        save_bundle(bundle := seeded_bundle(name), folder / name, force=True)
        click.echo(f"{folder / name}: {bundle.manifest.precision}")


if __name__ == "__main__":
    main()
