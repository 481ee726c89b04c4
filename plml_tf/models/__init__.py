"""Keras layers and models. Importing this package registers all of them for `.keras` files."""

from plml_tf.models.backbones import Backbone, Conv4, ResidualBlock, ResNet12
from plml_tf.models.frozen import FeatureAdapter
from plml_tf.models.layers import BatchNorm, ConvBatchNorm, Mode
from plml_tf.models.length_scales import LengthScales
from plml_tf.models.network import Network
from plml_tf.models.presets import KerasHubBackbone
from plml_tf.models.readout import Whitening
from plml_tf.models.smoothing import TransformerEncoderLayer

__all__ = [
    "Backbone",
    "BatchNorm",
    "Conv4",
    "ConvBatchNorm",
    "FeatureAdapter",
    "KerasHubBackbone",
    "LengthScales",
    "Mode",
    "Network",
    "ResNet12",
    "ResidualBlock",
    "TransformerEncoderLayer",
    "Whitening",
]
