"""A pretrained backbone that is not trained, in the runtime that `backbone.runtime` selects."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from plml_tf.data.datasets import ImageDataset
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.distribute.worker_group import LOCAL_GROUP, WorkerGroup
from plml_tf.embedding.encoders import Encoder, create_onnx_encoder
from plml_tf.embedding.onnx_runtime import is_onnx_installed
from plml_tf.embedding.views import average_views
from plml_tf.errors import UserError
from plml_tf.models.presets import KerasHubBackbone
from plml_tf.utils import hardware

ONNX, TENSORFLOW = "onnx", "tensorflow"


class FrozenBackbone(NamedTuple):
    """A network from one view `[n, size, size, 3]`, in [0, 255], to features `[n, width]`.

    Attributes:
        embed: The network in float32 TensorFlow operations.
        digest: It identifies the weights of `embed`.
        onnx_model: The network in int8, if the runtime is `onnx`.
    """

    embed: Callable[[tf.Tensor], tf.Tensor]
    digest: str
    width: int
    onnx_model: bytes | None = None

    @classmethod
    def from_preset(cls, preset: KerasHubBackbone, image_size: int, runtime: str) -> FrozenBackbone:
        """`runtime` is a result of `resolve_runtime`."""
        onnx_model = None
        if runtime == ONNX:
            from plml_tf.embedding.dinov2_graph import convert_dinov2  # It needs an extra.

            scaling = preset.pixel_scale, preset.pixel_offset
            onnx_model = convert_dinov2(preset.model, *scaling, image_size)
        return cls(preset.embed, preset.digest, preset.width, onnx_model)

    @property
    def features_spec(self) -> tf.TensorSpec:
        """The result of `embed_views`."""
        return tf.TensorSpec([None, 1, 1, self.width], tf.float32, "features")

    def create_encoder(self, group: WorkerGroup = LOCAL_GROUP) -> Encoder:
        """Returns `onnx_model`, or else `embed`, as an encoder whose work `group` shares."""
        if self.onnx_model:
            return _shard_encoder(create_onnx_encoder(self.onnx_model, self.width), group)
        batched_embed = BatchedFunction(self.embed, group)

        @hardware.disable_tensor_float()
        def embed_array(views: np.ndarray) -> np.ndarray:
            return batched_embed(ImageDataset.from_array(views))

        # A GPU's kernels round differently, so its features have a cache of their own.
        return Encoder(
            self.digest + ("-gpu" if hardware.has_gpu() else ""), self.width, embed_array
        )

    def embed_views(self, views: tf.Tensor) -> tf.Tensor:
        """As `views.embed_views`, in TensorFlow operations, for `[n, size, size, 3 or 6]`."""
        views = tf.cast(views, tf.float32)
        if views.shape[-1] == 3:
            return self.embed(views)[:, None, None]
        frames, crops = tf.split(views, 2, -1)
        is_distinct = tf.reduce_any(frames != crops, [1, 2, 3])
        features = self.embed(tf.concat([frames, tf.boolean_mask(crops, is_distinct)], 0))
        count = tf.shape(views)[0]
        crop_indices = count + tf.cumsum(tf.cast(is_distinct, tf.int32), exclusive=True)
        crop_features = tf.gather(features, tf.where(is_distinct, crop_indices, tf.range(count)))
        return average_views(features[:count], crop_features, keras.ops)[:, None, None]


def resolve_runtime(runtime: str, preset: KerasHubBackbone | None) -> str:
    """Resolves `backbone.runtime`, and raises `UserError` for a value that the run cannot have."""
    is_supported = preset is not None and _is_convertible(preset) and is_onnx_installed()
    if runtime == "auto":
        return ONNX if is_supported and not hardware.has_gpu() else TENSORFLOW
    if runtime == ONNX and not is_supported:
        raise UserError(
            f"backbone.runtime={ONNX} needs DINOv2 small, base or large as backbone.name, and the "
            "extra `pretrained`: in the checkout, run pip install '.[pretrained]'."
        )
    return runtime


def _is_convertible(preset: KerasHubBackbone) -> bool:
    from keras_hub.models import DINOV2Backbone

    model = preset.model
    return type(model) is DINOV2Backbone and preset.has_class_token and not model.use_swiglu_ffn


def _shard_encoder(encoder: Encoder, group: WorkerGroup) -> Encoder:
    def embed_in_shards(views: np.ndarray) -> np.ndarray:
        shards = np.array_split(views, min(len(views), group.num_workers * len(group.devices)))
        return np.concatenate(list(group.map_jobs(lambda shard, _: encoder.embed(shard), shards)))

    return encoder._replace(embed=embed_in_shards)
