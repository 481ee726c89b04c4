"""The network that pretraining and meta-training share."""

from typing import Any, Self

import keras
import tensorflow as tf

from plml_tf.models.backbones import Backbone
from plml_tf.models.layers import build_dense, register_layer


@register_layer
class Network(keras.Model):
    """The backbone φ and the base-class classifier c_b (PLML, section 4.1)."""

    def __init__(self, backbone: Backbone, num_classes: int, **kwargs: Any) -> None:
        kwargs.setdefault("dtype", "float32")
        super().__init__(**kwargs)
        self.backbone = backbone
        self.classifier = build_dense(backbone.width, num_classes, name="classifier")
        if not self.trainable:  # Keras does not apply the constructor's option to sublayers.
            self.backbone.trainable = self.classifier.trainable = False
        self.built = True

    def call(self, images: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        """Maps images `[n, size, size, 3]` in [0, 255] to logits `[n, num_classes]`."""
        return self.classifier(self.backbone.embed(images, training=training))

    def summary(self, *args: Any, image_size: int | None = None, **kwargs: Any) -> None:
        """Prints the layers and the backbone's blocks, with output shapes for `image_size`."""
        # Keras knows the output shape only of a layer that was called on a symbolic tensor.
        images = keras.Input((image_size, image_size, 3))
        self.backbone.record_output_shapes(images)
        self.call(images)
        kwargs.setdefault("expand_nested", True)
        super().summary(*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "backbone": keras.saving.serialize_keras_object(self.backbone),
            "num_classes": self.classifier.units,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone = keras.saving.deserialize_keras_object(config["backbone"])
        return cls(**config | {"backbone": backbone})

    def get_named_layers(self) -> dict[str, keras.Layer]:
        """Returns the layers by the prefixes of their checkpoint keys."""
        return {"backbone": self.backbone, "classifier": self.classifier}

    def classify(self, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each image's most probable base class and its probability (PLML, equation 3)."""
        logits = self(images, training=False)
        return tf.argmax(logits, -1, tf.int32), tf.reduce_max(tf.nn.softmax(logits), -1)
