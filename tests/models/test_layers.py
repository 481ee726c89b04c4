"""Tests of the backbones and layers against float64 references."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

from plml_tf.models.backbones import Conv4, ResNet12
from plml_tf.models.layers import BatchNorm, ConvBatchNorm, Mode
from plml_tf.models.ops.convolution import convolve
from plml_tf.models.smoothing import TransformerEncoderLayer
from tests.reference import formulas
from tests.support import SMALL_RESNET, generate_color_images

KEY, OTHER_KEY = tf.constant([1, 2]), tf.constant([1, 3])


def randomize_vectors(layer):
    """Randomizes biases and normalization weights, whose initial 0 and 1 would hide errors."""
    rng = np.random.default_rng(0)
    for weight in layer.weights:
        if len(weight.shape) == 1 or weight.name == "bias":
            low = 0.2 if weight.name == "variance" else -1
            weight.assign(rng.uniform(low, 1, weight.shape))
    return layer


@pytest.mark.parametrize("batch_statistics", [False, True])
@pytest.mark.parametrize(
    ("create_backbone", "apply_reference"),
    [(Conv4, formulas.apply_conv4), (SMALL_RESNET, formulas.apply_resnet12)],
)
def test_backbone_matches_the_reference(create_backbone, apply_reference, batch_statistics):
    backbone = randomize_vectors(create_backbone())
    images = generate_color_images(6, 1, size=21)[:, 0]
    actual = backbone.embed(images, Mode(batch_statistics=batch_statistics))
    expected = apply_reference(backbone, images, batch_statistics)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("create_backbone", "expected_shape"), [(Conv4, (5, 5, 64)), (ResNet12, (6, 6, 512))]
)
def test_feature_maps_have_the_shape_in_the_paper(create_backbone, expected_shape):
    assert create_backbone().compute_map_shape(84) == expected_shape


@pytest.mark.parametrize("batch_size", [0, 1])
def test_backbone_pads_a_batch_to_two_images(batch_size, monkeypatch):
    backbone, images = Conv4(), generate_color_images(3, 1)[:, 0]
    expected = backbone.embed(images)[:batch_size]
    conv2d, batch_sizes = tf.nn.conv2d, []

    def record_batch_size(inputs, *args, **kwargs):
        batch_sizes.append(len(inputs))
        return conv2d(inputs, *args, **kwargs)

    monkeypatch.setattr(tf.nn, "conv2d", record_batch_size)
    np.testing.assert_allclose(backbone.embed(images[:batch_size]), expected, atol=1e-6)
    assert batch_sizes == [2] * 4


def test_batch_norm_updates_running_statistics_only_on_request():
    norm = BatchNorm(2)
    inputs = np.random.default_rng(0).normal(3, 2, (4, 3, 3, 2)).astype(np.float32)
    norm(inputs, mode=Mode(batch_statistics=True))
    assert not norm.mean.numpy().any()
    norm(inputs, mode=Mode(batch_statistics=True, update_statistics=True))
    np.testing.assert_allclose(norm.mean, 0.1 * inputs.mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(norm.variance, 0.9 + 0.1 * inputs.var((0, 1, 2), ddof=1), rtol=1e-5)


@pytest.mark.parametrize("input_channels", [3, 16], ids=["from patches", "from outputs"])
def test_statistics_mask_excludes_images_from_the_statistics(input_channels):
    layer = ConvBatchNorm(input_channels, 64)
    inputs = np.random.default_rng(0).normal(0.5, 1, (6, 5, 5, input_channels)).astype(np.float32)
    mask = np.array([True, False, True, True, False, False])
    mode = Mode(batch_statistics=True, update_statistics=True, statistics_mask=tf.constant(mask))
    outputs = np.float64(convolve(inputs, layer.kernel))
    mean, variance = outputs[mask].mean((0, 1, 2)), outputs[mask].var((0, 1, 2))
    expected = (outputs - mean) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(layer(inputs, mode=mode), expected, atol=1e-4)
    np.testing.assert_allclose(layer.norm.mean, 0.1 * mean, atol=1e-6)
    np.testing.assert_allclose(layer.norm.variance, 0.9 + 0.1 * variance * 75 / 74, rtol=1e-5)


def test_conv4_trains_with_the_fused_kernel_after_the_first_layer():
    embed = functools.partial(Conv4().embed, mode=Mode(batch_statistics=True))
    graph = tf.function(embed).get_concrete_function(generate_color_images(1, 2)[0]).graph
    assert [op.type for op in graph.get_operations()].count("FusedBatchNormV3") == 3


def test_transformer_layer_matches_the_reference():
    layer = randomize_vectors(TransformerEncoderLayer(16, 0.1))
    features = np.random.default_rng(0).normal(size=(7, 16))
    actual = layer(tf.cast(features, tf.float32)[None])[0]
    np.testing.assert_allclose(actual, formulas.apply_encoder_layer(layer, features), atol=1e-5)


def test_dropout_depends_only_on_the_key():
    transformer, backbone = TransformerEncoderLayer(16, 0.1), SMALL_RESNET()
    features, images = tf.random.stateless_normal([1, 7, 16], KEY), generate_color_images(1, 4)[0]
    for call_with_key in (
        lambda key: transformer.call_with_dropout(features, key),
        lambda key: backbone(images, mode=Mode(dropout_key=key)),
    ):
        np.testing.assert_array_equal(call_with_key(KEY), call_with_key(KEY))
        assert not np.array_equal(call_with_key(KEY), call_with_key(OTHER_KEY))


def record_dropout_draws(widths, monkeypatch):
    """Returns the first image's uniform values for each dropout mask of a ResNet12's pass."""
    uniform, draws = Mode.uniform, []

    def record_draw(*args):
        values = uniform(*args)
        draws.append(values[0, 0, 0].numpy())
        return values

    monkeypatch.setattr(Mode, "uniform", record_draw)
    ResNet12(widths)(np.zeros((2, 16, 16, 3)), mode=Mode(dropout_key=KEY))
    assert len(draws) == 2 * len(widths)
    return draws


@pytest.mark.parametrize("widths", [(8, 8, 8, 8), (8, 9, 10), (8, 16, 8), (10, 8, 8)])
def test_resnet12_draws_a_different_dropout_mask_for_each_layer(widths, monkeypatch):
    draws = record_dropout_draws(widths, monkeypatch)
    assert len({values[:8].tobytes() for values in draws}) == len(draws)


def test_resnet12_keeps_the_dropout_masks_of_saved_runs(monkeypatch):
    widths = (64, 128, 256, 512)
    draws = record_dropout_draws(widths, monkeypatch)
    for values, (width, index) in zip(draws, itertools.product(widths, range(2)), strict=True):
        expected = tf.random.stateless_uniform([2, width], tf.random.fold_in(KEY, width + index))
        np.testing.assert_array_equal(values, expected[0])
