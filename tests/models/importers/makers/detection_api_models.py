"""Builds narrow SSDs with the TensorFlow Object Detection API, and exports them as its users do.

Weights are seeded and random. Batch norms are fitted to photos, so boxes depend on the picture.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import MagicMock

import numpy as np
import tensorflow as tf
from google.protobuf import text_format
from PIL import Image

# The API imports these for training and for other architectures.
for unused in ("tensorflow_io", "official.vision.image_classification.efficientnet"):
    for end in range(unused.count(".") + 1):
        sys.modules[unused.rsplit(".", end)[0]] = MagicMock()
sys.modules["official.legacy.image_classification.efficientnet"] = MagicMock()

from object_detection import export_tflite_graph_lib_tf2, exporter_lib_v2  # noqa: E402
from object_detection.builders import model_builder  # noqa: E402
from object_detection.protos import pipeline_pb2  # noqa: E402

photos, out = map(Path, sys.argv[1:])

LAYERS = """conv_hyperparams {
  activation: RELU_6 regularizer { l2_regularizer {} }
  initializer { variance_scaling_initializer { factor: 0.5 } }
  batch_norm { scale: true decay: 0 epsilon: 0.001 } }"""
COMMON = """
  box_coder { faster_rcnn_box_coder { y_scale: 10 x_scale: 10 height_scale: 5 width_scale: 5 } }
  matcher { argmax_matcher {} } similarity_calculator { iou_similarity {} }
  loss { classification_loss { weighted_sigmoid {} } localization_loss { weighted_smooth_l1 {} } }
"""
FPN_LITE = f"""
  num_classes: 3
  image_resizer {{ fixed_shape_resizer {{ height: 256 width: 320 }} }}
  feature_extractor {{
    type: "ssd_mobilenet_v2_fpn_keras" use_depthwise: true depth_multiplier: 0.25 min_depth: 16
    fpn {{ min_level: 3 max_level: 7 additional_layer_depth: 128 }}
    override_base_feature_extractor_hyperparams: true {LAYERS} }}
  anchor_generator {{ multiscale_anchor_generator {{
    min_level: 3 max_level: 7 anchor_scale: 4 aspect_ratios: [1, 2, 0.5] scales_per_octave: 2 }} }}
  box_predictor {{ weight_shared_convolutional_box_predictor {{
    depth: 32 num_layers_before_predictor: 2 kernel_size: 3 class_prediction_bias_init: -2.5
    share_prediction_tower: true use_depthwise: true {LAYERS} }} }}
  post_processing {{ score_converter: SIGMOID batch_non_max_suppression {{
    score_threshold: 1e-8 iou_threshold: 0.6 max_detections_per_class: 100
    max_total_detections: 100 use_static_shapes: false }} }}
"""
MOBILENET_V1 = f"""
  num_classes: 7
  image_resizer {{ fixed_shape_resizer {{ height: 300 width: 300 }} }}
  feature_extractor {{
    type: "ssd_mobilenet_v1_keras" depth_multiplier: 0.25 min_depth: 16
    override_base_feature_extractor_hyperparams: true {LAYERS} }}
  anchor_generator {{ ssd_anchor_generator {{
    num_layers: 6 min_scale: 0.2 max_scale: 0.95 aspect_ratios: [1, 2, 0.5, 3, 0.3333] }} }}
  box_predictor {{ convolutional_box_predictor {{
    kernel_size: 1 box_code_size: 4 use_dropout: false {LAYERS} }} }}
  post_processing {{ score_converter: SOFTMAX batch_non_max_suppression {{
    score_threshold: 0.25 iou_threshold: 0.45 max_detections_per_class: 12
    max_total_detections: 60 }} }}
"""


def samples(size):
    paths = sorted(photos.glob("*.jpg"))[-40:]
    return np.float32([Image.open(path).convert("RGB").resize(size) for path in paths]) / 127.5 - 1


def export(name, description):
    config = pipeline_pb2.TrainEvalPipelineConfig()
    text_format.Parse(f"model {{ ssd {{ {description} {COMMON} }} }}", config)
    resizer = config.model.ssd.image_resizer.fixed_shape_resizer
    images = samples((resizer.width, resizer.height))
    tf.keras.utils.set_random_seed(0)
    model = model_builder.build(config.model, is_training=True)
    tf.keras.backend.set_learning_phase(1)
    model.predict(tf.constant(images[:1]), None)
    for layer in model.submodules:
        # Random networks are chaotic unless most units stay on, which no trained network is.
        if isinstance(layer, tf.keras.layers.BatchNormalization) and layer.built:
            layer.beta.assign(tf.fill(layer.beta.shape, 1.5))
    model.predict(tf.constant(images), None)
    tf.keras.backend.set_learning_phase(0)
    with TemporaryDirectory() as work:
        tf.train.CheckpointManager(tf.train.Checkpoint(model=model), work, 1).save()
        exporter_lib_v2.export_inference_graph("image_tensor", config, work, f"{work}/served")
        flags = ["--saved-model", f"{work}/served/saved_model", "--output", out / f"{name}.onnx"]
        subprocess.run([sys.executable, "-m", "tf2onnx.convert", *flags, "--opset=13"], check=True)
        export_tflite_graph_lib_tf2.export_tflite_model(config, work, f"{work}/lite", 20, False)
        converter = tf.lite.TFLiteConverter.from_saved_model(f"{work}/lite/saved_model")
        converter.allow_custom_ops = True
        (out / f"{name}_float.tflite").write_bytes(converter.convert())


export("api_fpn_lite", FPN_LITE)
export("api_mobilenet_v1", MOBILENET_V1)
