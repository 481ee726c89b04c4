"""Batched inference over a whole dataset."""

import math
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from plml_tf.data.datasets import ImageDataset
from plml_tf.distribute.worker_group import LOCAL_GROUP, PerDeviceFunction, WorkerGroup
from plml_tf.utils import hardware
from plml_tf.utils.progress import create_progress_bar

# On a CPU, batches are fastest while their feature maps fit in the cache.
_PIXELS_PER_BATCH = {"cpu": 2**16, "gpu": 2**21}
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 8, 2048
_MIN_BATCHES_FOR_STATIC_SHAPE = 16
_MAX_BYTES_IN_MEMORY = 2**29


def compute_batch_size(image_size: int) -> int:
    """Returns the inference batch size for square images with `image_size` pixels per side."""
    pixel_count = _PIXELS_PER_BATCH["gpu" if hardware.has_gpu() else "cpu"]
    return min(max(pixel_count // image_size**2, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)


class BatchedFunction:
    """A function of images `[n, size, size, 3]`, traced once and applied in bounded memory.

    The batches are sharded among the devices of `worker_group`, and every worker gets all results.
    """

    def __init__(
        self, function: Callable[[tf.Tensor], Any], worker_group: WorkerGroup = LOCAL_GROUP
    ) -> None:
        self._function = PerDeviceFunction(
            function, worker_group, use_xla=hardware.should_compile()
        )

    def __call__(
        self,
        images: ImageDataset,
        title: str | None = None,
        on_progress: Callable[[int], object] | None = None,
    ) -> Any:
        """Returns the function's array, or nest of arrays, for all `images`.

        Args:
            title: The label of a progress bar; None shows no bar.
            on_progress: Called after each batch with the number of newly processed images.
        """
        image_count, batch_size = len(images), compute_batch_size(images.pixels.shape[1])
        starts = list(range(0, max(image_count, 1), batch_size))
        # Winograd convolution needs a static batch size, so the last batch overlaps the previous.
        has_static_shape = len(starts) >= _MIN_BATCHES_FOR_STATIC_SHAPE
        if has_static_shape:
            starts[-1] = image_count - batch_size
        shape = [batch_size if has_static_shape else None, *images.pixels.shape[1:]]
        spec = tf.TensorSpec(shape, images.pixels.dtype)
        batches = [slice(start, start + batch_size) for start in starts]
        results = self._function.map([spec], lambda batch: [images.take(batch)], batches)
        outputs, processed_count = None, 0
        description = (
            f"inference with batch_size={batch_size}. Free the device, or lower data.image_size"
        )
        with (
            create_progress_bar(title, image_count, "image") as progress_bar,
            hardware.explain_out_of_memory(description),
        ):
            for batch, result in zip(batches, results, strict=True):
                if outputs is None:
                    outputs = tf.nest.map_structure(
                        lambda values: _allocate_output(image_count, values), result
                    )
                arrays = zip(tf.nest.flatten(outputs), tf.nest.flatten(result), strict=True)
                for output, values in arrays:
                    output[batch] = values
                new_count = min(batch.stop, image_count) - processed_count
                processed_count += new_count
                progress_bar.update(new_count)
                if on_progress:
                    on_progress(new_count)
        return outputs

    def apply_masked(
        self, images: ImageDataset, mask: np.ndarray, title: str | None = None
    ) -> ImageDataset:
        """Returns a dataset of results, indexed like `images`, that is readable only at `mask`."""
        selected = ImageDataset(images.pixels, images.store_indices[mask])
        result_indices = np.where(mask, np.cumsum(mask) - 1, len(selected))
        return ImageDataset(self(selected, title), result_indices)


def _allocate_output(row_count: int, template: np.ndarray) -> np.ndarray:
    """Allocates `row_count` rows like those of `template`, in a temporary file if large."""
    shape = (row_count, *template.shape[1:])
    if math.prod(shape) * template.itemsize <= _MAX_BYTES_IN_MEMORY:
        return np.empty(shape, template.dtype)
    with tempfile.TemporaryFile() as file:
        # Not a sparse file, so that a full disk raises OSError here instead of SIGBUS later.
        for _ in range(row_count):
            file.write(bytes(template[0].nbytes))
        file.flush()
        return np.memmap(file, template.dtype, "r+", shape=shape)
