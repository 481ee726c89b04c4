"""Scalar losses and metrics of logits `[..., num_classes]` and integer labels `[...]`."""

import tensorflow as tf


def compute_cross_entropy(
    logits: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor | float = 1.0
) -> tf.Tensor:
    """Returns the weighted cross-entropy, averaged over all examples, including zero weights."""
    return tf.reduce_mean(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def compute_accuracy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the top-1 accuracy in percent."""
    return 100 * tf.reduce_mean(tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32))
