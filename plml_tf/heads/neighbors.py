"""Exact nearest-neighbor search, whose cost is bounded by subsampling the nodes."""

import tensorflow as tf

# A graph has at most this many labeled nodes, and as many unlabeled nodes.
MAX_GRAPH_NODES = 2**14

_SEARCH_BATCH_SIZE = 512


def find_nearest_neighbors(nodes: tf.Tensor, num_neighbors: int | tf.Tensor) -> tf.Tensor:
    """Returns indices `[n, num_neighbors]` of the L2-normalized `nodes`, nearest first.

    A node is not its own neighbor.
    """
    node_count = tf.shape(nodes)[0]
    batches = tf.map_fn(
        lambda start: _search_batch(nodes, start, num_neighbors),
        tf.range(0, node_count, _SEARCH_BATCH_SIZE),
        parallel_iterations=1,
    )
    return tf.reshape(batches, [-1, num_neighbors])[:node_count]


def _search_batch(nodes: tf.Tensor, start: tf.Tensor, num_neighbors: int | tf.Tensor) -> tf.Tensor:
    """Returns the neighbors of the batch of nodes at `start`, padded to the full batch size."""
    batch = nodes[start : start + _SEARCH_BATCH_SIZE]
    similarities = tf.matmul(batch, nodes, transpose_b=True)
    indices = tf.math.top_k(similarities, num_neighbors + 1).indices[:, 1:]
    return tf.pad(indices, [[0, _SEARCH_BATCH_SIZE - tf.shape(batch)[0]], [0, 0]])


def subsample_evenly(values: tf.Tensor, max_rows: int) -> tf.Tensor:
    """Returns at most `max_rows` evenly spaced rows of `values`."""
    row_count = tf.shape(values, tf.int64)[0]
    sample_size = tf.minimum(row_count, max_rows)
    return tf.gather(values, tf.range(sample_size) * row_count // tf.maximum(sample_size, 1))
