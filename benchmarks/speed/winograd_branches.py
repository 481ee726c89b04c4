"""Times a forward or training pass with and without each branch of `should_use_winograd`.

    python -m benchmarks.speed.winograd_branches [CASE ...]

The two variants alternate in one process. Each time is a median, in float32, on 32 px images.
"""

import dataclasses
import functools
import sys
import time
from unittest import mock

import plml_tf  # noqa: F401  It sets variables that TensorFlow reads on import.

# isort: split
import numpy as np
import tensorflow as tf

from benchmarks.speed.timing import PICKS, QUERIES, WAYS
from plml_tf.distribute.inference import compute_batch_size
from plml_tf.heads.inner_loop import BATCH_STATISTICS, InnerLoop
from plml_tf.heads.maml import compute_graph_features, compute_query_logits
from plml_tf.models.backbones import Conv4, ResNet12
from plml_tf.models.layers import Mode, build_dense
from plml_tf.models.ops import winograd
from plml_tf.utils import hardware

IMAGE_SIZE = 32
SHOTS = 5
EPISODE_SIZE = WAYS * (SHOTS + QUERIES)
MIN_REPEATS, MIN_SECONDS = 5, 12

should_use_winograd = winograd.should_use_winograd


def use_wide_layers_only(inputs, kernel, is_training):
    """Applies the rule of a CPU with AVX-512, which has no branch for narrow layers."""
    with mock.patch.object(hardware, "read_cpu_flags", return_value={"avx2", "avx512f"}):
        return should_use_winograd(inputs, kernel, is_training)


def use_static_batches_only(inputs, kernel, is_training):
    return inputs.shape[0] is not None and should_use_winograd(inputs, kernel, is_training)


def use_direct_convolution(*_):
    return False


def create_gradient_step(variables, compute_loss):
    def compute_gradients(images):
        with tf.GradientTape() as tape:
            loss = compute_loss(images)
        return tape.gradient(loss, variables)

    return compute_gradients, EPISODE_SIZE


def create_training_step(create_backbone):
    backbone, mode = create_backbone(), Mode.for_training(tf.constant([1, 2]), tf.float32)
    return create_gradient_step(
        backbone.trainable_variables, lambda images: tf.nn.l2_loss(backbone.embed(images, mode))
    )


def create_embedding_step():
    return ResNet12().embed, compute_batch_size(IMAGE_SIZE)


def create_picking_step():
    """Returns a GP-MAML episode without its graph module. The picks make a batch size dynamic."""
    backbone = Conv4()
    head = build_dense(int(np.prod(backbone.compute_map_shape(IMAGE_SIZE))), WAYS)
    inner_loop = InnerLoop(backbone, head, 0.5, 0.5)
    mode = dataclasses.replace(BATCH_STATISTICS, gradient_dtype=tf.float32)
    labels = tf.tile(tf.eye(WAYS), [SHOTS, 1])
    query_indices = np.arange(WAYS * QUERIES)
    # A variable, so that the graph optimizer cannot infer the number of picks.
    picks = tf.Variable(tf.one_hot(np.where(query_indices < PICKS, query_indices % WAYS, -1), WAYS))

    def compute_loss(images):
        features = compute_graph_features(inner_loop, images, labels, mode)
        logits = compute_query_logits(inner_loop, images, labels, picks, mode)
        return tf.nn.l2_loss(features) + tf.nn.l2_loss(logits)

    return create_gradient_step(backbone.trainable_variables, compute_loss)


# By name: the step's factory, the rule with the branch, and the rule without it.
CASES = {
    "wide_training": (
        functools.partial(create_training_step, ResNet12),
        use_wide_layers_only,
        use_direct_convolution,
    ),
    "wide_embedding": (create_embedding_step, should_use_winograd, use_direct_convolution),
    "narrow_conv4": (
        functools.partial(create_training_step, Conv4),
        should_use_winograd,
        use_wide_layers_only,
    ),
    "narrow_resnet12": (
        functools.partial(create_training_step, ResNet12),
        should_use_winograd,
        use_wide_layers_only,
    ),
    "dynamic_batch": (create_picking_step, should_use_winograd, use_static_batches_only),
}


def time_case(create_step, *rules):
    """Returns the median milliseconds of the step under each rule."""
    step, batch_size = create_step()
    shape = (batch_size, IMAGE_SIZE, IMAGE_SIZE, 3)
    images = tf.constant(np.random.default_rng(0).integers(0, 256, shape, np.uint8))
    functions = []
    for rule in rules:
        with mock.patch.object(winograd, "should_use_winograd", rule):
            # `partial` creates a new object, which keeps the traces apart.
            functions.append(tf.function(functools.partial(step), autograph=False))
            functions[-1](images)
    seconds = []
    while len(seconds) < MIN_REPEATS or np.sum(seconds) < MIN_SECONDS:
        seconds.append([time_call(function, images) for function in functions])
    return 1000 * np.median(seconds, 0)


def time_call(function, images):
    start_time = time.perf_counter()
    function(images)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with_branch, without_branch = time_case(*CASES[name])
        print(
            f"{name}: {with_branch:.0f} ms with, {without_branch:.0f} ms without, "
            f"ratio {without_branch / with_branch:.2f}",
            flush=True,
        )
