"""Selects the pseudo-labeled queries that join the support set (GP-MAML, Algorithm 2).

The functions take the query `logits` `[queries, classes]` and the support set's one-hot `labels`.
"""

import tensorflow as tf

from plml_tf.heads.head import mask_absent_classes


def pick_all(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns one-hot `[queries, classes]`: each query's most probable class in `labels`."""
    return tf.one_hot(tf.argmax(mask_absent_classes(logits, labels), -1), tf.shape(logits)[-1])


def pick_adaptively(
    logits: tf.Tensor, labels: tf.Tensor, max_per_class: int | None = None
) -> tf.Tensor:
    """Returns `pick_all` with zeros for all but the k most confident queries of each class.

    k is the size of the smallest pseudo-class, which may be 0, and is at most `max_per_class`.
    """
    pseudo_labels = pick_all(logits, labels)
    is_present = tf.reduce_sum(labels, 0) > 0
    class_sizes = tf.where(is_present, tf.reduce_sum(pseudo_labels, 0), tf.float32.max)
    quota = tf.reduce_min(class_sizes)
    if max_per_class is not None:
        quota = tf.minimum(quota, max_per_class)

    # The log odds have the same order as the top probability, and differ where that rounds to 1.
    logits = mask_absent_classes(logits, labels)
    other_logits = tf.where(pseudo_labels > 0, tf.float32.min, logits)
    log_odds = tf.reduce_max(logits, -1) - tf.reduce_logsumexp(other_logits, -1)
    indices = tf.range(tf.shape(logits)[0])
    wins_tie = (log_odds == log_odds[:, None]) & (indices < indices[:, None])
    precedes = (log_odds > log_odds[:, None]) | wins_tie
    ranks = tf.matmul(tf.cast(precedes, tf.float32), pseudo_labels)
    return pseudo_labels * tf.cast(ranks < quota, tf.float32)
