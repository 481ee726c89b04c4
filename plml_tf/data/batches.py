"""Shuffled mini-batches, addressed by step."""

import functools

import numpy as np

from plml_tf.utils import randomness


def sample_batch_indices(
    image_count: int, batch_size: int, seed: int, purpose: str, step: int
) -> np.ndarray:
    """Returns the indices `[batch_size]`, below `image_count`, of the batch at `step`.

    Each epoch is a new permutation without its partial batch, so a batch repeats an image only
    if `image_count` is less than `batch_size`.
    """
    epoch, batch = divmod(step, max(image_count // batch_size, 1))
    order = _get_epoch_permutation(image_count, seed, purpose, epoch)
    return order.take(np.arange(batch * batch_size, (batch + 1) * batch_size), mode="wrap")


@functools.lru_cache(maxsize=8)
def _get_epoch_permutation(image_count: int, seed: int, purpose: str, epoch: int) -> np.ndarray:
    return randomness.create_rng(seed, purpose, epoch).permutation(image_count)
