"""The `Head` interface, its input, and the tensor functions that heads share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from plml_tf.heads.inference_mode import InferenceMode

# Maps query embeddings `[n, width]` to logits `[n, classes]`.
type LogitsFunction = Callable[[tf.Tensor], tf.Tensor]


class Task(NamedTuple):
    """A batch of few-shot episodes. If the head `reads_pixels`, `width` is `size, size, 3`.

    Attributes:
        support: `[episodes, support_images, width]`.
        labels: One-hot `[episodes, support_images, classes]`.
        query: `[episodes, queries, width]`.
        unlabeled: `[episodes, unlabeled_images, width]`, for semi-supervised heads only.
    """

    support: tf.Tensor
    labels: tf.Tensor
    query: tf.Tensor
    unlabeled: tf.Tensor | None = None


class Head:
    """A classifier that adapts to a task without assigning any variable.

    Attributes:
        name: Its identifier in results and exports.
        inference: An `InferenceMode`, or its string value.
        reads_pixels: It adapts the backbone, and so takes images in [0, 255], not embeddings.
        assumes_balance: It requires the queries to be evenly distributed over the classes.
        max_classes: The maximum number of classes in a task, or None for no limit.
        max_images: The maximum number of images in a task, or None for no limit.
    """

    name: str
    inference: InferenceMode
    reads_pixels = False
    assumes_balance = False
    max_classes: int | None = None
    max_images: int | None = None

    def logits(self, task: Task) -> tf.Tensor:
        """Returns the query logits `[episodes, queries, classes]`."""
        raise NotImplementedError

    def compute_probabilities(self, task: Task) -> tf.Tensor:
        """Returns the softmax of `logits`, with 0 for a class without support images."""
        return tf.nn.softmax(mask_absent_classes(self.logits(task), task.labels))

    def compute_outputs(self, task: Task) -> dict[str, tf.Tensor]:
        """Returns `logits` and, if the head picks queries, one-hot `picks` of the same shape."""
        return {"logits": self.logits(task)}

    def fit_support(self, support: tf.Tensor, labels: tf.Tensor) -> LogitsFunction:
        """Returns the head's inductive `logits` for one support set. This hook is optional.

        It serves support sets whose one-hot labels, of `images * classes` floats, are too large.

        Args:
            support: `[images, width]`.
            labels: int32 `[images]`, which include every class from 0 to their maximum.
        """
        raise NotImplementedError


def mask_absent_classes(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Sets `logits` to the float32 minimum for classes absent from one-hot `labels`.

    Args:
        logits: `[..., queries, classes]`.
        labels: `[..., images, classes]`.
    """
    return tf.where(tf.reduce_sum(labels, axis=-2, keepdims=True) > 0, logits, tf.float32.min)


def compute_prototypes(features: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Returns each class's weighted mean of `features`: `[episodes, classes, width]`.

    Args:
        features: `[episodes, n, width]`.
        weights: One-hot or soft class assignments `[episodes, n, classes]`.
    """
    return tf.matmul(normalize_per_class(weights), features, transpose_a=True)


def compute_class_means(features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns the means `[classes, width]` of `features` `[n, width]` by int32 `labels` `[n]`."""
    return tf.math.unsorted_segment_mean(features, labels, tf.reduce_max(labels) + 1)


def compute_cosines(rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Returns the cosine similarities `[..., n, m]` of `[..., n, width]` and `[..., m, width]`."""
    return tf.matmul(l2_normalize(rows), l2_normalize(columns), transpose_b=True)


def normalize_per_class(weights: tf.Tensor) -> tf.Tensor:
    """Scales `[episodes, n, classes]` so that each class that is present sums to 1."""
    return tf.math.divide_no_nan(weights, tf.reduce_sum(weights, 1, keepdims=True))


def compute_mean_shots(labels: tf.Tensor) -> tf.Tensor:
    """Returns the mean image count `[episodes, 1, 1]` of the classes in one-hot `labels`."""
    counts = tf.reduce_sum(labels, 1, keepdims=True)
    image_count = tf.reduce_sum(counts, -1, keepdims=True)
    return image_count / tf.reduce_sum(tf.sign(counts), -1, keepdims=True)


def l2_normalize(vectors: tf.Tensor) -> tf.Tensor:
    """Scales `vectors` to unit length along the last axis."""
    return tf.nn.l2_normalize(vectors, -1)


def map_episodes(function: Callable[..., Any], task: Task, num_outputs: int = 1) -> list[tf.Tensor]:
    """Calls `function(*episode)` on each episode of `task`, and stacks its float32 outputs.

    Heads that compute batch statistics use it, because those must not mix episodes.
    """
    tensors = tuple(tensor for tensor in task if tensor is not None)
    if task.labels.shape[0] == 1:
        return [output[None] for output in function(*(tensor[0] for tensor in tensors))]
    return tf.map_fn(
        lambda episode: list(function(*episode)),
        # A GPU can neither unstack nor gather uint8 without XLA.
        tuple(tf.cast(tensor, tf.float32) for tensor in tensors),
        fn_output_signature=[tf.float32] * num_outputs,
        parallel_iterations=2,
    )


# The plug-in heads for the setting `eval.extra_heads`, by name. A config file registers them.
EXTRA_HEADS: dict[str, Head] = {}
