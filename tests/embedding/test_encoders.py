import os
import subprocess
import sys

import numpy as np
import tensorflow as tf

from plml_tf.distribute.worker_group import WorkerGroup
from plml_tf.embedding.dinov2_graph import convert_dinov2
from plml_tf.embedding.frozen_backbone import FrozenBackbone


def test_create_encoder_keeps_order_of_views_across_devices(create_random_dinov2):
    model = convert_dinov2(create_random_dinov2(14), np.float32([0.01]), np.float32([-1]), 14)
    backbone = FrozenBackbone(None, "unused", 32, model)
    group = WorkerGroup(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    views = np.random.default_rng(0).integers(0, 256, (5, 14, 14, 3), np.uint8)
    expected = backbone.create_encoder().embed(views)
    for count in (1, 5):
        actual = backbone.create_encoder(group).embed(views[:count])
        np.testing.assert_array_equal(actual, expected[:count])


def test_package_import_disables_onnx_runtime_telemetry():
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    script = "import os, plml_tf.embedding; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).strip() == b"1"
