"""The registry of values for the setting `optimizer`. A config file may add its own."""

from collections.abc import Callable

import keras
import tensorflow as tf


class Muon(keras.optimizers.Muon):
    """Orthogonalized momentum (Jordan et al., 2024) for convolutions, and Adam for the rest.

    Keras's Muon orthogonalizes only rank-2 weights, which would skip every convolution.
    """

    def _should_use_adamw(self, variable: keras.Variable) -> bool:
        return len(variable.shape) != 4

    def zeropower_via_newtonschulz5(self, x: tf.Tensor, steps: int) -> tf.Tensor:
        matrix = tf.reshape(x, [-1, x.shape[-1]])
        orthogonal = super().zeropower_via_newtonschulz5(matrix, steps)
        return tf.reshape(super().lr_adjust(orthogonal), x.shape)

    def lr_adjust(self, x: tf.Tensor) -> tf.Tensor:
        return x  # The adjustment needs the flattened shape, so it is applied above.


# Each factory takes the setting `weight_decay`. An optimizer that has a `weight_decay` applies it,
# decoupled. For any other, `TrainStep` adds L2 decay to the gradient, as the papers do.
OPTIMIZERS: dict[str, Callable[[float], keras.Optimizer]] = {
    "sgd": lambda weight_decay: keras.optimizers.SGD(momentum=0.9, nesterov=True),
    "adam": lambda weight_decay: keras.optimizers.Adam(epsilon=1e-8),
    "muon": lambda weight_decay: Muon(
        weight_decay=weight_decay, adam_weight_decay=0.0, momentum=0.9
    ),
}
