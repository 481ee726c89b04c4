"""The inner loop of MAML, ANIL and BOIL (GP-MAML, equations 1, 3 and 4)."""

import dataclasses
from typing import NamedTuple

import keras
import tensorflow as tf

from plml_tf.heads.head import mask_absent_classes
from plml_tf.models.backbones import Backbone
from plml_tf.models.layers import Mode
from plml_tf.utils import hardware

BATCH_STATISTICS = Mode(batch_statistics=True)


class Weights(NamedTuple):
    """Tensors that substitute for the trainable variables, because assignment stops gradients."""

    backbone: list[tf.Tensor]
    head: list[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class InnerLoop:
    """Adapts a backbone and a linear head to a task without assigning their trainable variables.

    Attributes:
        backbone_learning_rate: The backbone's step size, which is 0 in ANIL.
        head_learning_rate: The head's step size, which is 0 in BOIL.
        steps: The number of gradient steps.
        first_order: Treat the inner gradients as constants.
    """

    backbone: Backbone
    head: keras.layers.Dense
    backbone_learning_rate: float
    head_learning_rate: float
    steps: int = 1
    first_order: bool = False

    def get_initial_weights(self) -> Weights:
        """Returns the current values of the trainable variables."""
        return Weights(
            [tf.convert_to_tensor(variable) for variable in self.backbone.trainable_variables],
            [tf.convert_to_tensor(variable) for variable in self.head.trainable_variables],
        )

    def compute_features(
        self, weights: Weights, images: tf.Tensor, mode: Mode = BATCH_STATISTICS
    ) -> tf.Tensor:
        """Maps images `[n, size, size, 3]` to flattened feature maps `[n, width]`."""
        state = list(zip(self.backbone.trainable_variables, weights.backbone, strict=True))
        with keras.StatelessScope(state) as scope:
            features = self.backbone.embed_flattened(images, mode)
        for variable in self.backbone.non_trainable_variables:
            if (updated_value := scope.get_current_value(variable)) is not None:
                variable.assign(updated_value)
        return features

    def compute_logits(self, weights: Weights, features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns the head's first outputs `[n, classes]`, one per column of one-hot `labels`."""
        kernel, bias = weights.head
        return mask_absent_classes((features @ kernel + bias)[:, : tf.shape(labels)[-1]], labels)

    def adapt(
        self,
        images: tf.Tensor,
        labels: tf.Tensor,
        masked: bool = False,
        update_statistics: bool = False,
        gradient_dtype: tf.DType | None = None,
    ) -> Weights:
        """Returns the weights after `steps` gradient steps on the mean cross-entropy.

        The forward passes are always float32: rounding them roughly doubles the error of the
        meta-gradient, while rounding their derivatives adds a negligible error.

        Args:
            images: `[n, size, size, 3]`.
            labels: One-hot `[n, classes]`.
            masked: Exclude images whose label is all zeros from the loss and the batch statistics.
            update_statistics: Update the running statistics from the first forward pass.
            gradient_dtype: The dtype that the convolutions' derivatives may use.
        """
        mask = tf.reduce_sum(labels, -1) > 0 if masked else None
        if mask is not None and not hardware.is_compiling():
            # Only XLA needs static shapes. Otherwise it is faster to drop the excluded images.
            images, labels, mask = images[mask], labels[mask], None
        mode = dataclasses.replace(
            BATCH_STATISTICS,
            statistics_mask=mask,
            update_statistics=update_statistics,
            gradient_dtype=gradient_dtype,
        )

        weights = self.get_initial_weights()
        # A backbone that is not adapted runs once, outside the inner tape.
        fixed_features = None
        if not self.backbone_learning_rate:
            fixed_features = self.compute_features(weights, images, mode)
        for _ in range(self.steps):
            targets = labels / tf.reduce_sum(labels)
            weights = self.take_step(weights, images, targets, mode, fixed_features)
            mode = dataclasses.replace(mode, update_statistics=False)
        return weights

    def take_step(
        self,
        weights: Weights,
        images: tf.Tensor,
        targets: tf.Tensor,
        mode: Mode,
        fixed_features: tf.Tensor | None = None,
    ) -> Weights:
        """Takes one gradient step on -sum(`targets` log p), where `targets` is `[n, classes]`.

        If `backbone_learning_rate` is 0, `fixed_features` must hold the features of `images`.
        """
        watched = Weights(
            weights.backbone if self.backbone_learning_rate else [],
            weights.head if self.head_learning_rate else [],
        )
        mode = dataclasses.replace(mode, second_order=not self.first_order)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            features = fixed_features
            if self.backbone_learning_rate:
                features = self.compute_features(weights, images, mode)
            log_probabilities = tf.nn.log_softmax(self.compute_logits(weights, features, targets))
            loss = -tf.reduce_sum(targets * log_probabilities)
        gradient = tape.gradient(loss, watched, unconnected_gradients="zero")
        return Weights(
            self._apply_gradients(weights.backbone, gradient.backbone, self.backbone_learning_rate),
            self._apply_gradients(weights.head, gradient.head, self.head_learning_rate),
        )

    def _apply_gradients(
        self, values: list[tf.Tensor], gradients: list[tf.Tensor], learning_rate: float
    ) -> list[tf.Tensor]:
        if not learning_rate:
            return values
        if self.first_order:
            gradients = [tf.stop_gradient(gradient) for gradient in gradients]
        return [
            value - learning_rate * gradient
            for value, gradient in zip(values, gradients, strict=True)
        ]
