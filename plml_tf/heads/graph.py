"""Propagation over the similarity graph of an episode (Zhou et al., 2004; Rodríguez et al., 2020).

Features are float32 `[episodes, images, width]`.
"""

import tensorflow as tf

_DEGREE_EPSILON = 1e-4
_MIN_DIVISOR = 1e-12


def compute_squared_distances(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Returns `[episodes, n, m]` for `rows` `[episodes, n, d]` and `columns` `[episodes, m, d]`."""
    # Centering preserves distances and avoids catastrophic cancellation in the expansion below. The
    # center is computed from `columns` only, so that no row's distances depend on another row.
    center = tf.stop_gradient(tf.reduce_mean(columns, axis=1, keepdims=True))
    rows, columns = rows - center, columns - center
    norms = tf.reduce_sum(rows**2, -1)[:, :, None] + tf.reduce_sum(columns**2, -1)[:, None, :]
    return tf.nn.relu(norms - tf.matmul(2 * rows, columns, transpose_b=True))


def compute_gaussian_affinity(features: tf.Tensor) -> tf.Tensor:
    """Returns A_ij = exp(-D_ij / s) with a zero diagonal: `[episodes, images, images]`.

    D holds the squared distances, and s is their sample standard deviation off the diagonal.
    """
    # A is scale-invariant, and scaling to [-1, 1] keeps the variance of D within float32's range.
    centered = features - tf.stop_gradient(tf.reduce_mean(features, axis=1, keepdims=True))
    max_magnitude = tf.stop_gradient(tf.reduce_max(tf.abs(centered), [1, 2], keepdims=True))
    centered /= tf.maximum(max_magnitude, _MIN_DIVISOR)
    node_count = tf.shape(features)[1]
    off_diagonal = 1 - tf.eye(node_count)
    pair_count = tf.cast(node_count, tf.float32) * tf.cast(node_count - 1, tf.float32)
    pair_count = tf.maximum(pair_count, 2.0)
    distances = compute_squared_distances(centered, centered) * off_diagonal
    mean = tf.reduce_sum(distances, [1, 2], keepdims=True) / pair_count
    squared_deviations = tf.math.squared_difference(distances, mean) * off_diagonal
    variance = tf.reduce_sum(squared_deviations, [1, 2], keepdims=True) / (pair_count - 1)
    return tf.exp(distances * -tf.math.rsqrt(tf.maximum(variance, _MIN_DIVISOR))) * off_diagonal


def compute_neighbor_affinity(features: tf.Tensor, num_neighbors: int) -> tf.Tensor:
    """Returns W_ij = exp(-mean((z_i - z_j)^2) / 2) (GP-MAML, equation 5).

    An edge is kept if either node is among the other's `num_neighbors` nearest, counting itself.
    The shape is `[episodes, images, images]`.
    """
    node_count = tf.shape(features)[1]
    distances = compute_squared_distances(features, features) * (1 - tf.eye(node_count))
    # Exactly symmetric, because the edges are selected by comparing these values.
    exponents = (distances + tf.linalg.matrix_transpose(distances)) / (-4 * features.shape[-1])
    degree = tf.minimum(num_neighbors, node_count)
    thresholds = tf.math.top_k(tf.stop_gradient(exponents), degree).values[..., -1:]
    is_neighbor = exponents >= thresholds
    is_edge = is_neighbor | tf.linalg.matrix_transpose(is_neighbor)
    return tf.exp(exponents) * tf.cast(is_edge, tf.float32)


class Propagator:
    """Multiplies by P = (I - alpha N)^-1, where N is `affinity` normalized by its degrees.

    I - alpha N is positive definite for alpha < 1, so every product reuses one Cholesky factor.
    """

    def __init__(self, affinity: tf.Tensor, alpha: float, epsilon: float = _DEGREE_EPSILON) -> None:
        scale = tf.math.rsqrt(epsilon + tf.reduce_sum(affinity, -1))
        scaled = affinity * (alpha * scale[:, :, None]) * scale[:, None, :]
        self._factor = tf.linalg.cholesky(tf.eye(tf.shape(affinity)[1]) - scaled)

    def propagate(self, values: tf.Tensor) -> tf.Tensor:
        """Returns P times `values` `[episodes, images, columns]`."""
        return tf.linalg.cholesky_solve(self._factor, values)

    def propagate_normalized(self, values: tf.Tensor) -> tf.Tensor:
        """Computes `propagate` with each row of P divided by its sum."""
        propagated = self.propagate(tf.concat([values, tf.ones_like(values[..., :1])], -1))
        return propagated[..., :-1] / propagated[..., -1:]


def propagate_embeddings(features: tf.Tensor, alpha: float) -> tf.Tensor:
    """Returns EP(Z) = P(Z) Z (PLML, equation 4)."""
    return Propagator(compute_gaussian_affinity(features), alpha).propagate(features)
