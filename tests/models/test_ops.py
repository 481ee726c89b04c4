"""Tests of the convolution and normalization kernels, up to their second derivatives."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from plml_tf.models.ops import winograd
from plml_tf.models.ops.convolution import convolve
from plml_tf.models.ops.normalization import batch_normalize_for_second_order
from plml_tf.utils import hardware
from tests.reference import formulas


def compute_relative_errors(function, reference, input_shapes, jit_compile):
    """Returns the errors of `function` in float32 against `reference` in float64.

    They are those of its value, its first derivatives and its second derivatives, in that order.
    """
    rng = np.random.default_rng(0)
    inputs = [rng.normal(0.5, 1, shape) for shape in input_shapes]

    def differentiate_twice(function, dtype):
        tensors = [tf.constant(array, dtype) for array in inputs]
        with tf.GradientTape() as outer_tape:
            outer_tape.watch(tensors)
            with tf.GradientTape() as inner_tape:
                inner_tape.watch(tensors)
                value = function(*tensors)
                loss = tf.nn.l2_loss(tf.nn.softplus(value))
            gradients = inner_tape.gradient(loss, tensors)
            gradient_loss = sum(map(tf.nn.l2_loss, gradients))
        return value, *gradients, *outer_tape.gradient(gradient_loss, tensors)

    results = tf.function(differentiate_twice, jit_compile=jit_compile)(function, tf.float32)
    return [
        np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)
        for actual, expected in zip(
            results, differentiate_twice(reference, tf.float64), strict=True
        )
    ]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("size", [2, 5])
def test_convolve_rounds_only_the_derivatives_to_the_gradient_dtype(size, jit_compile):
    function = functools.partial(convolve, gradient_dtype=tf.bfloat16)
    shapes = [(3, size, size, 4), (3, 3, 4, 8)]
    value_error, *errors = compute_relative_errors(function, convolve, shapes, jit_compile)
    assert value_error < 1e-6
    assert all(1e-4 < error < 0.01 for error in errors)


@given(height=st.integers(1, 13), width=st.integers(1, 13), batch_size=st.integers(1, 3))
def test_winograd_matches_the_reference(height, width, batch_size):
    rng = np.random.default_rng(0)
    inputs, kernel = rng.normal(size=(batch_size, height, width, 3)), rng.normal(size=(3, 3, 3, 2))
    signature = [tf.TensorSpec([None, height, width, 3]), tf.TensorSpec(kernel.shape)]
    function = tf.function(winograd.convolve, signature, autograph=False)
    actual = function(np.float32(inputs), np.float32(kernel))
    np.testing.assert_allclose(actual, formulas.convolve(inputs, kernel), atol=2e-4)


def test_winograd_derivatives_match_the_direct_convolution():
    shapes = [(2, 5, 9, 4), (3, 3, 4, 8)]
    errors = compute_relative_errors(winograd.convolve, convolve, shapes, jit_compile=False)
    assert max(errors) < 1e-4


def test_convolve_uses_winograd_only_for_the_gradients_in_bfloat16():
    rng = np.random.default_rng(0)
    shapes = [(16, 8, 8, 128), (3, 3, 128, 256), (16, 8, 8, 256)]
    inputs, kernel, upstream = (tf.constant(rng.normal(size=shape), tf.float32) for shape in shapes)

    def compute_value_and_gradients(function, dtype):
        with tf.GradientTape() as tape:
            tape.watch([inputs, kernel])
            outputs = tf.cast(function(tf.cast(inputs, dtype), kernel), tf.float32)
        return [outputs, *tape.gradient(outputs, [inputs, kernel], upstream)]

    convolve_directly = functools.partial(tf.nn.conv2d, strides=1, padding="SAME")
    value_error, *gradient_errors = (
        float(tf.norm(actual - expected) / tf.norm(expected))
        for actual, expected in zip(
            compute_value_and_gradients(convolve, tf.bfloat16),
            compute_value_and_gradients(convolve_directly, tf.float32),
            strict=True,
        )
    )
    assert value_error < 0.005 < min(gradient_errors)
    assert max(gradient_errors) < 0.03  # 1.5% with bfloat16 instructions, and 2.4% if emulated.


@pytest.mark.parametrize(
    ("cpu_flag", "batch_size", "gradient_dtype", "expected_direct_count"),
    [
        ("avx512f", 100, None, 2),
        ("avx512f", 2, tf.float32, 3),
        ("avx512f", None, tf.float32, 2),
        ("avx2", None, None, 3),
        ("avx2", 100, None, 2),
        ("avx2", 100, tf.float32, 0),
    ],
)
def test_convolve_selects_winograd_for_wide_layers_and_large_batches(
    monkeypatch, cpu_flag, batch_size, gradient_dtype, expected_direct_count
):
    monkeypatch.setattr(hardware, "read_cpu_flags", lambda: {"avx2", cpu_flag})

    @tf.function
    def apply_layers(inputs):
        for channels in ((64, 128), (128, 128), (128, 64)):
            inputs = convolve(inputs, tf.zeros([3, 3, *channels]), None, gradient_dtype)
        return inputs

    graph = apply_layers.get_concrete_function(tf.TensorSpec([batch_size, 8, 8, 64])).graph
    assert [op.type for op in graph.get_operations()].count("Conv2D") == expected_direct_count


@pytest.mark.parametrize("jit_compile", [False, True])
def test_batch_normalization_second_derivative_matches_the_unfused_formula(jit_compile):
    def normalize_unfused(inputs, scale, shift):
        mean = tf.reduce_mean(inputs, [0, 1, 2])
        variance = tf.reduce_mean((inputs - mean) ** 2, [0, 1, 2])
        return (inputs - mean) / tf.sqrt(variance + 1e-5) * scale + shift

    def normalize_fused(*arguments):
        return batch_normalize_for_second_order(*arguments)[0]

    shapes = [(3, 2, 2, 8), (8,), (8,)]
    errors = compute_relative_errors(normalize_fused, normalize_unfused, shapes, jit_compile)
    assert max(errors) < 1e-4
