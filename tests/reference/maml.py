"""A float64 reference of the GP-MAML paper for Conv4. It shares no code with the package.

TensorFlow supplies the convolution and the inner gradient. Weights are a flat list: each block's
kernel, scale and shift, then the head's kernel and bias. `statistics_from` selects the images that
the batch statistics are computed from.
"""

import numpy as np
import tensorflow as tf

from tests.reference.formulas import apply_dense, softmax, to_float64


def apply_block(inputs, kernel, scale, shift, statistics_from=slice(None), padded=False):
    outputs = tf.nn.conv2d(inputs, kernel, 1, "SAME")
    mean, variance = tf.nn.moments(outputs[statistics_from], [0, 1, 2])
    outputs = tf.nn.relu((outputs - mean) / tf.sqrt(variance + 1e-5) * scale + shift)
    if padded:
        outputs = tf.pad(outputs, [[0, 0], [1, 1], [1, 1], [0, 0]])
    batch_size, pooled_size = outputs.shape[0], outputs.shape[1] // 2
    cropped = outputs[:, : 2 * pooled_size, : 2 * pooled_size]
    windows = tf.reshape(cropped, [batch_size, pooled_size, 2, pooled_size, 2, -1])
    return tf.reduce_max(windows, [2, 4])


def apply_backbone(weights, images, statistics_from=slice(None)):
    outputs = to_float64(images) / 127.5 - 1
    for start in range(0, 12, 3):
        outputs = apply_block(outputs, *weights[start : start + 3], statistics_from)
    return outputs


def compute_logits(weights, images, statistics_from=slice(None)):
    features = tf.reshape(apply_backbone(weights, images, statistics_from), [len(images), -1])
    return features @ weights[12] + weights[13]


def compute_loss(logits, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def adapt(weights, images, labels, backbone_learning_rate, head_learning_rate, steps=1):
    """Returns the weights after `steps` steps of gradient descent."""
    weights = [tf.constant(weight) for weight in weights]
    learning_rates = [backbone_learning_rate] * 12 + [head_learning_rate] * 2
    for _ in range(steps):
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = compute_loss(compute_logits(weights, images), labels)
        gradients = tape.gradient(loss, weights)
        weights = [
            weight - learning_rate * gradient
            for weight, learning_rate, gradient in zip(
                weights, learning_rates, gradients, strict=True
            )
        ]
    return weights


def propagate_labels(feature_maps, labels, length_scales, num_neighbors):
    """Returns F `[n, classes]`, where the first `feature_maps` are the support set's."""
    node_count = len(feature_maps)
    outputs = feature_maps
    for block in length_scales.blocks:
        outputs = apply_block(outputs, *map(to_float64, block.trainable_weights), padded=True)
    hidden = apply_dense(length_scales.hidden, to_float64(outputs).reshape(node_count, -1))
    scales = apply_dense(length_scales.projection, np.maximum(hidden, 0))
    scaled = to_float64(feature_maps).reshape(node_count, -1) / scales
    affinity = np.exp(-((scaled[:, None] - scaled) ** 2).mean(-1) / 2)
    is_edge = np.zeros_like(affinity, bool)
    for node, neighbors in enumerate(np.argsort(-affinity, axis=1)[:, :num_neighbors]):
        is_edge[node, neighbors] = is_edge[neighbors, node] = True
    affinity *= is_edge
    normalized = affinity / np.sqrt(np.outer(affinity.sum(1), affinity.sum(1)))
    propagator = np.linalg.inv(np.eye(node_count) - 0.99 * normalized)
    return propagator[:, : len(labels)] @ np.eye(max(labels) + 1)[labels]


def pick_queries(scores, max_per_class=None):
    """Returns the sorted indices of the queries that Algorithm 2 picks."""
    pseudo_labels, confidences = scores.argmax(1), softmax(scores).max(1)
    groups = [np.flatnonzero(pseudo_labels == label) for label in range(scores.shape[1])]
    quota = min(len(group) for group in groups)
    if max_per_class is not None:
        quota = min(quota, max_per_class)
    picked = [group[np.argsort(-confidences[group], kind="stable")[:quota]] for group in groups]
    return np.sort(np.concatenate(picked))
