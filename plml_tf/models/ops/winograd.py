"""3x3 convolution with a quarter of the multiplications: F(4x4, 3x3) of Lavin and Gray (2016).

Along each axis, four outputs are A'((G kernel) * (B inputs)) of six inputs. Every step is a matrix
product, so derivatives of any order save the same fraction.
"""

import functools
import math

import numpy as np
import tensorflow as tf

from plml_tf.utils import hardware

# The interpolation points, besides infinity. They have less rounding error than the usual ones.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_OUTPUT_TILE_SIZE = 4
_INPUT_TILE_SIZE = 6
_MIN_TILES_PER_BATCH = 64


def _build_evaluation_matrix(num_coefficients: int) -> np.ndarray:
    """Returns `[6, num_coefficients]`, which evaluates a polynomial at `_POINTS` and infinity."""
    finite_rows = np.vander(_POINTS, num_coefficients, increasing=True)
    return np.vstack([finite_rows, np.eye(num_coefficients)[-1]])


_A = _build_evaluation_matrix(_OUTPUT_TILE_SIZE)
_G = _build_evaluation_matrix(3)
_B = np.linalg.inv(_build_evaluation_matrix(_INPUT_TILE_SIZE)).T


def should_use_winograd(inputs: tf.Tensor, kernel: tf.Tensor, is_training: bool) -> bool:
    """Returns whether there are enough channels and tiles to amortize the transforms.

    A dynamic batch size counts as large only if `is_training`. An export, which may run on other
    hardware, therefore always uses the direct convolution.
    """
    if kernel.shape[0] != 3 or None in inputs.shape[1:]:
        return False
    if hardware.has_gpu() or hardware.is_compiling():  # cuDNN and XLA select their own algorithms.
        return False
    batch_size, height, width, _ = inputs.shape
    _, _, input_channels, output_channels = kernel.shape
    if batch_size is None:
        is_large_batch = is_training
    else:
        tile_count = batch_size * _count_tiles(height) * _count_tiles(width)
        is_large_batch = tile_count >= _MIN_TILES_PER_BATCH
    # Without AVX-512, oneDNN's direct gradients run at two thirds of its forward pass's speed.
    has_avx2_only = hardware.read_cpu_flags() & {"avx2", "avx512f"} == {"avx2"}
    # Below 8 pixels, the gain in a narrow layer does not amortize the tracing time.
    if is_training and has_avx2_only and min(height, width) >= 8:
        min_channels = 64
    else:
        min_channels = max(128, 4 * height, 4 * width)
    return (
        is_large_batch
        and min(height, width) >= _OUTPUT_TILE_SIZE
        and min(input_channels, output_channels) >= min_channels
        and (inputs.dtype == tf.float32 or output_channels >= 256)
    )


def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Convolves with stride 1 and "SAME" padding.

    Args:
        inputs: `[n, height, width, input_channels]`.
        kernel: `[3, 3, input_channels, output_channels]`.
    """
    _, height, width, input_channels = inputs.shape
    output_channels = kernel.shape[-1]
    tile_rows, tile_columns = _count_tiles(height), _count_tiles(width)
    input_tile, output_tile = _INPUT_TILE_SIZE, _OUTPUT_TILE_SIZE
    to_constant = functools.partial(tf.constant, dtype=inputs.dtype)

    input_tiles = tf.reshape(tf.transpose(inputs, [1, 2, 0, 3]), [height, -1])
    input_tiles = to_constant(_build_input_transform(height)) @ input_tiles
    input_tiles = tf.reshape(input_tiles, [input_tile * tile_rows, width, -1])
    input_tiles = to_constant(_build_input_transform(width)) @ input_tiles

    kernel_tiles = to_constant(np.kron(_G, _G)) @ tf.reshape(kernel, [9, -1])
    products = tf.matmul(
        tf.reshape(input_tiles, [input_tile, tile_rows, input_tile, -1, input_channels]),
        tf.reshape(kernel_tiles, [input_tile, 1, input_tile, input_channels, -1]),
    )

    tiles = to_constant(_A.T) @ tf.reshape(products, [input_tile, -1])
    tiles = to_constant(_A.T) @ tf.reshape(tiles, [output_tile * tile_rows, input_tile, -1])
    tiles = tf.reshape(
        tiles, [output_tile, tile_rows, output_tile, tile_columns, -1, output_channels]
    )
    outputs = tf.reshape(
        tf.transpose(tiles, [4, 1, 0, 3, 2, 5]),
        [-1, output_tile * tile_rows, output_tile * tile_columns, output_channels],
    )
    if height % output_tile or width % output_tile:
        return tf.slice(outputs, [0, 0, 0, 0], [-1, height, width, -1])  # Indexing is slower.
    return outputs


def _count_tiles(length: int) -> int:
    return math.ceil(length / _OUTPUT_TILE_SIZE)


def _build_input_transform(length: int) -> np.ndarray:
    """Returns `[6 * tiles, length]`: it pads an axis, extracts overlapping tiles and applies B."""
    tile_count = _count_tiles(length)
    matrix = np.zeros((_INPUT_TILE_SIZE, tile_count, _OUTPUT_TILE_SIZE * tile_count + 2))
    for tile_index in range(tile_count):
        start = _OUTPUT_TILE_SIZE * tile_index
        matrix[:, tile_index, start : start + _INPUT_TILE_SIZE] = _B
    return matrix[..., 1 : 1 + length].reshape(-1, length)
