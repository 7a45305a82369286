"""Detection transformers, as `transformers` builds them."""

from typing import Any

import torch
import transformers

from ssdserve.models.importers.settings import IMAGENET_LEVELS, UNIT_LEVELS
from ssdserve.schema.model_spec import InputSpec
from ssdserve.scripts.data.seeded.calibration import calibrate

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


def input_of(model_type: str, side: int) -> InputSpec:
    levels = IMAGENET_LEVELS if model_type in ("detr", "rf_detr") else UNIT_LEVELS
    return InputSpec(side, side, *levels)


def seeded_transformer(model_type: str, side: int, options: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **options)
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    for layer in model.modules():
        # Some layers start at zero, and an export or an engine might then leave them out.
        if isinstance(layer, torch.nn.Linear) and not layer.weight.any():
            torch.nn.init.normal_(layer.weight, std=0.02)
    scorers = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and ("class" in name or "score_head" in name)
    ]
    calibrate(model, input_of(model_type, side), scorers)
    return model
