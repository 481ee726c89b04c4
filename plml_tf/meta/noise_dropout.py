"""PLML's noise dropout (section 4.2). It reads the queries' labels, so it is for training only."""

import math

import tensorflow as tf


def sort_by_anchor_distance(features: tf.Tensor) -> tf.Tensor:
    """Sorts each class of `[ways, images, width]` by ascending distance to its first image.

    An episode's images are in random order, so the first is a random anchor. The result starts with
    the support set, and ends with the images that are most likely mislabeled.
    """
    distances = tf.reduce_sum(tf.math.squared_difference(features, features[:, :1]), -1)
    order = tf.argsort(tf.stop_gradient(distances), axis=1, stable=True)
    # A matmul, because the gradient of a gather is sparse and nondeterministic on a GPU.
    return tf.matmul(tf.one_hot(order, features.shape[1]), features)


def count_kept_queries(num_queries: int, drop_rate: float) -> int:
    """Returns Q - floor(drop_rate Q), the number of queries per class that enter the loss."""
    return num_queries - math.floor(round(drop_rate * num_queries, 9))
