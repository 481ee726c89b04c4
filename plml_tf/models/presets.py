"""Pretrained backbones, loaded from KerasHub presets."""

import contextlib
import functools
import hashlib
import io
import logging
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from plml_tf.data.resampling import resize_images
from plml_tf.errors import UserError
from plml_tf.models.backbones import BACKBONES, Backbone
from plml_tf.models.hub import import_keras_hub, resolve_preset
from plml_tf.models.layers import Mode, register_layer

DEFAULT_INPUT_SIZE = 224
# DINOv2 loses several points on small images that are enlarged bilinearly.
RESIZE_METHOD = "bicubic"

_IMAGENET_STATISTICS = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}

_log = logging.getLogger(__name__)


@register_layer
class KerasHubBackbone(Backbone):
    """A KerasHub image backbone with its publisher's pixel scaling.

    A Transformer's feature map is its class token, with shape `[n, 1, 1, width]`. Batch
    normalization uses the pretrained statistics in every `Mode`, because estimates from a few
    labeled images are noisy. Only Keras's `training=True` updates them and enables dropout.

    Args:
        preset: A KerasHub preset name, a URL such as `hf://OWNER/MODEL`, or a directory.
        input_size: The height and width that images are resized to.
        ignore_registers: Count register tokens as patches, as `data.rules_version=2` does.

    Attributes:
        pixel_scale, pixel_offset: They map pixels in [0, 255] to the input range of `model`.
        digest: A hash of the input size, pixel scaling and weights at load time.
    """

    def __init__(
        self, preset: str, input_size: int, ignore_registers: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.preset = preset
        self.ignore_registers = ignore_registers
        self.input_size = input_size
        self.model, self.pixel_scale, self.pixel_offset = _load_preset(preset, input_size)
        self.width = self.model.output.shape[-1]
        digest = hashlib.sha256(str(input_size).encode())
        # Patches alone form a square grid; a class token makes their count non-square.
        token_count = self.model.output.shape[1]
        register_count = 0 if ignore_registers else getattr(self.model, "num_register_tokens", 0)
        self.has_class_token = not _is_square(token_count - register_count)
        if self.has_class_token and _is_square(token_count):
            digest.update(b"class token")  # Features cached with `ignore_registers` differ here.
        for array in (self.pixel_scale, self.pixel_offset, *self.model.get_weights()):
            digest.update(np.ascontiguousarray(array).data)
        self.digest = digest.hexdigest()[:32]

    def get_config(self) -> dict[str, Any]:
        """Returns the constructor's arguments. Loading a `.keras` file reads the preset again."""
        return super().get_config() | {
            "preset": self.preset,
            "input_size": self.input_size,
            "ignore_registers": self.ignore_registers,
        }

    def feature_maps(self, images: tf.Tensor, mode: Mode) -> tf.Tensor:
        pixels = 127.5 * (tf.cast(images, tf.float32) + 1)
        if pixels.shape[1] != self.input_size:
            pixels = tf.clip_by_value(resize_images(pixels, self.input_size, RESIZE_METHOD), 0, 255)
        inputs = tf.nest.pack_sequence_as(
            self.model.input, [pixels * self.pixel_scale + self.pixel_offset]
        )
        outputs = self.model(inputs)  # Keras forwards `training` through its call context.
        if outputs.shape.rank == 4:
            return outputs
        embeddings = outputs[:, 0] if self.has_class_token else tf.reduce_mean(outputs, 1)
        return embeddings[:, None, None]


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count


def _load_preset(name: str, input_size: int) -> tuple[Any, np.ndarray, np.ndarray]:
    """Returns the KerasHub model, and the scale and offset of its input pixels."""
    choices = f"backbone.name is {name!r}; it must be {', '.join(BACKBONES)} or a KerasHub preset"
    keras_hub = import_keras_hub(f"{choices}.", "To train from scratch, set backbone.name=conv4.")
    directory = Path(name).expanduser()
    if not (directory.is_dir() or "://" in name or name in keras_hub.models.Backbone.presets):
        raise UserError(f"{choices}, such as hf://facebook/dinov2-small or a directory.")
    try:
        preset = str(directory) if directory.is_dir() else resolve_preset(name)
        image_shape = (input_size, input_size, 3)
        with contextlib.redirect_stdout(io.StringIO()):  # MobileNet's converter prints each layer.
            model = keras_hub.models.Backbone.from_preset(preset, image_shape=image_shape)
        scale, offset = _load_pixel_scaling(preset)
    except Exception as error:  # The hubs, converters and file readers share no exception type.
        raise UserError(
            f"backbone.name={name} cannot be loaded at {input_size} px: {error}"
        ) from error
    if len(model.inputs) != 1 or len(getattr(model.output, "shape", ())) not in (3, 4):
        raise UserError(
            f"backbone.name={name} is not supported: a preset must take images as its only input "
            "and return one tensor of tokens or feature maps."
        )
    _enable_depthwise_kernels(model)
    return model, np.asarray(scale, np.float32), np.asarray(offset, np.float32)


def _enable_depthwise_kernels(model: keras.Model) -> None:
    """Makes each `Conv2D` with one group per channel, as in MobileNet, a depthwise convolution.

    Keras compiles a grouped convolution with XLA, which makes MobileNet six times slower on a CPU.
    """

    def convolve(layer: keras.layers.Conv2D, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
        return keras.ops.depthwise_conv(inputs, keras.ops.swapaxes(kernel, 2, 3), *options)

    for layer in model._flatten_layers():
        is_grouped = isinstance(layer, keras.layers.Conv2D) and layer.groups > 1
        if is_grouped and layer.kernel.shape[2:] == (1, layer.groups):
            layer.convolution_op = functools.partial(convolve, layer)


def _load_pixel_scaling(preset: str) -> tuple[Any, Any]:
    """Returns the scale and offset that map pixels in [0, 255] to the preset's input range."""
    from keras_hub.layers import ImageConverter
    from keras_hub.src.utils.preset_utils import check_file_exists, load_json

    # KerasHub creates no converter for some Transformers models, including DINOv2.
    if check_file_exists(preset, "preprocessor_config.json"):
        statistics = load_json(preset, "preprocessor_config.json")
    else:
        try:
            converter = ImageConverter.from_preset(preset)
        except FileNotFoundError, ValueError:
            converter = None
        if converter is not None:
            return converter.scale or 1.0, converter.offset or 0.0
        statistics = {}
    if not statistics.keys() >= _IMAGENET_STATISTICS.keys():
        _log.warning("%s defines no pixel scaling. Using the ImageNet mean and std.", preset)
        statistics = _IMAGENET_STATISTICS
    mean, std = np.array(statistics["image_mean"]), np.array(statistics["image_std"])
    return 1 / (255 * std), -mean / std
