"""Tests that every layer class of the package behaves as a Keras layer."""

import importlib
import json
import pkgutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import plml_tf
from plml_tf import models
from plml_tf.models.backbones import SequentialBackbone
from plml_tf.models.layers import ModeLayer
from tests.support import get_user_environment

# Keras raises this warning when it saves weights.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")

IMAGE_SHAPE = (16, 16, 3)
ABSTRACT_CLASSES = {ModeLayer, models.Backbone, SequentialBackbone}
# By class name: a factory that takes a preset directory and layer options, and one input's shape.
EXAMPLES = {
    "BatchNorm": (lambda _, **options: models.BatchNorm(4, **options), (3, 3, 4)),
    "Conv4": (lambda _, **options: models.Conv4(**options), IMAGE_SHAPE),
    "ConvBatchNorm": (lambda _, **options: models.ConvBatchNorm(1, 16, True, **options), (4, 4, 1)),
    "FeatureAdapter": (lambda _, **options: models.FeatureAdapter(8, **options), (1, 1, 8)),
    "KerasHubBackbone": (
        lambda preset, **options: models.KerasHubBackbone(preset, 16, **options),
        IMAGE_SHAPE,
    ),
    "LengthScales": (lambda _, **options: models.LengthScales((2, 2, 8), **options), (32,)),
    "Network": (
        lambda _, **options: models.Network(models.ResNet12((4,), 0.5), 3, **options),
        IMAGE_SHAPE,
    ),
    "ResidualBlock": (
        lambda _, **options: models.ResidualBlock(3, 4, 0.5, 0, **options),
        (4, 4, 3),
    ),
    "ResNet12": (lambda _, **options: models.ResNet12((4,), 0.5, **options), IMAGE_SHAPE),
    "TransformerEncoderLayer": (
        lambda _, **options: models.TransformerEncoderLayer(8, 0.5, **options),
        (3, 8),
    ),
    "Whitening": (lambda _, **options: models.Whitening(4, **options), (4,)),
}
WITH_DROPOUT = {"Network", "ResidualBlock", "ResNet12", "TransformerEncoderLayer"}

each_layer = pytest.mark.parametrize("name", EXAMPLES)


@pytest.fixture
def create_layer(request):
    """Returns a function that creates the example layer `name`, and a batch of inputs for it."""

    def create(name, /, **options):
        factory, input_shape = EXAMPLES[name]
        preset = request.getfixturevalue("tiny_preset") if name == "KerasHubBackbone" else None
        inputs = np.random.default_rng(0).uniform(0, 2, (6, *input_shape))
        scale = 127 if input_shape == IMAGE_SHAPE else 1
        return factory(preset, **options), np.float32(scale * inputs)

    return create


def apply_layer(layer, inputs):
    """Embeds with a backbone, so that its pooling weights are used, and calls any other layer."""
    return layer.embed(inputs) if isinstance(layer, models.Backbone) else layer(inputs)


def build_functional_model(layer, input_shape):
    inputs = keras.Input(input_shape)
    features = keras.layers.Flatten()(apply_layer(layer, inputs))
    return keras.Model(inputs, keras.layers.Dense(1)(features))


class SubclassedModel(keras.Model):
    """Relies on Keras to forward `training` to the sublayers."""

    def __init__(self, layer, input_shape):
        super().__init__()
        self.layer = layer
        self.output_layers = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
        self(np.zeros((2, *input_shape), np.float32))

    def call(self, inputs, training=None):
        return self.output_layers(apply_layer(self.layer, inputs))


def list_running_statistics(layer):
    return [w for w in layer.non_trainable_weights if w.name.endswith(("mean", "variance"))]


def read_values(variables):
    return [variable.numpy() for variable in variables]


def count_changed(variables, previous_values):
    pairs = zip(read_values(variables), previous_values, strict=True)
    return sum(not np.array_equal(value, previous) for value, previous in pairs)


def list_subclasses(base):
    return {c for child in base.__subclasses__() for c in {child} | list_subclasses(child)}


def test_examples_cover_every_layer_class():
    for module in pkgutil.walk_packages(plml_tf.__path__, "plml_tf."):
        importlib.import_module(module.name)
    classes = {c for c in list_subclasses(keras.Layer) if c.__module__.startswith("plml_tf.")}
    assert {c.__name__ for c in classes - ABSTRACT_CLASSES} == EXAMPLES.keys()


@each_layer
def test_layer_round_trips_through_its_config(create_layer, name):
    layer, inputs = create_layer(name, name="example")
    restored = type(layer).from_config(layer.get_config())
    assert restored.name == "example"
    restored.set_weights(layer.get_weights())
    np.testing.assert_array_equal(restored(inputs), layer(inputs))


@each_layer
@pytest.mark.parametrize("build_model", [build_functional_model, SubclassedModel])
def test_fit_trains_the_layer_and_predict_changes_nothing(create_layer, name, build_model):
    layer, inputs = create_layer(name)
    model = build_model(layer, inputs.shape[1:])
    statistics = list_running_statistics(layer)
    initial_statistics = read_values(statistics)
    initial_weights = read_values(layer.trainable_weights)
    # Tracing the two kinds of model takes the same path, and eager execution is faster here.
    model.compile("sgd", "mse", run_eagerly=build_model is SubclassedModel)

    predictions = model.predict(inputs, verbose=0)
    np.testing.assert_allclose(model.predict(inputs[:1], verbose=0), predictions[:1], atol=1e-5)
    assert count_changed(statistics, initial_statistics) == 0

    model.fit(inputs, np.arange(6.0), verbose=0)
    assert count_changed(statistics, initial_statistics) == len(statistics)
    assert count_changed(layer.trainable_weights, initial_weights) >= len(initial_weights) / 2


@each_layer
def test_dropout_acts_in_training_only(create_layer, name):
    layer, inputs = create_layer(name)
    np.testing.assert_array_equal(layer(inputs, training=False), layer(inputs))
    outputs = [layer(inputs, training=True) for _ in range(2)]
    assert np.array_equal(*outputs) == (name not in WITH_DROPOUT)


def test_fit_draws_new_dropout_masks_at_each_step(create_layer):
    layer, inputs = create_layer("ResidualBlock")
    model = build_functional_model(layer, inputs.shape[1:])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(inputs, np.arange(6.0), epochs=3, shuffle=False, verbose=0).history
    assert len(set(history["loss"])) == 3


@each_layer
def test_frozen_layer_stays_frozen_in_training_and_in_its_config(create_layer, name):
    layer, inputs = create_layer(name, trainable=False)
    for frozen in (layer, type(layer).from_config(layer.get_config())):
        initial_weights = frozen.get_weights()
        frozen(inputs, training=True)
        assert count_changed(frozen.weights, initial_weights) == 0
        assert not any(weight.trainable for weight in frozen.weights)


def test_keras_files_load_in_a_fresh_process(create_layer, tmp_path):
    expected = {}
    for name in EXAMPLES:
        layer, inputs = create_layer(name)
        for weight in layer.weights:  # So that no weight equals that of a new layer.
            weight.assign_add(np.random.default_rng(0).uniform(0, 0.1, weight.shape))
        is_model = isinstance(layer, keras.Model)
        model = layer if is_model else build_functional_model(layer, inputs.shape[1:])
        model.save(tmp_path / f"{name}.keras")
        np.save(tmp_path / f"{name}.npy", inputs)
        expected[name] = model(inputs)
    script = (
        "import json, sys, plml_tf.models, keras, numpy\n"
        "print(json.dumps({\n"
        "    name: keras.saving.load_model(f'{name}.keras')(numpy.load(f'{name}.npy'))\n"
        "    .numpy().tolist() for name in sys.argv[1:]}))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, *EXAMPLES], cwd=tmp_path, env=get_user_environment()
    )
    actual = json.loads(output)
    for name, outputs in expected.items():
        np.testing.assert_allclose(actual[name], outputs, rtol=1e-5, atol=1e-5, err_msg=name)


class PluginBackbone(models.Backbone):
    """Follows docs/extending.md: it takes no layer options, and is not registered."""

    def __init__(self, width):
        super().__init__()
        self.width = width
        self.convolution = keras.layers.Conv2D(width, 3)
        self.norm = keras.layers.BatchNormalization()
        self.norm(self.convolution(tf.zeros([2, *IMAGE_SHAPE])))

    def feature_maps(self, images, mode):
        return self.norm(self.convolution(images), training=mode.batch_statistics)


def test_plugin_backbone_trains_and_reloads(create_layer, tmp_path):
    _, images = create_layer("Conv4")
    network = models.Network(PluginBackbone(4), 2)
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    network.fit(images, np.arange(6) % 2, verbose=0)
    assert network.backbone.norm.moving_mean.numpy().any()
    network.save(tmp_path / "network.keras")
    custom_objects = {"PluginBackbone": PluginBackbone}
    restored = keras.saving.load_model(tmp_path / "network.keras", custom_objects)
    np.testing.assert_array_equal(restored(images), network(images))


def test_backbone_trains_on_a_dynamic_image_size():
    backbone = models.ResNet12((32,))
    model = build_functional_model(backbone, (None, None, 3))
    images = np.random.default_rng(0).uniform(0, 255, (2, 6, 8, 3)).astype(np.float32)
    signature = [tf.TensorSpec([None, None, None, 3])]
    tf.function(lambda inputs: model(inputs, training=True), signature)(images)
    first_block = backbone.blocks[0].convolutions[0]
    outputs = tf.nn.conv2d(images / 127.5 - 1, first_block.kernel, 1, "SAME").numpy()
    np.testing.assert_allclose(first_block.norm.mean, 0.1 * outputs.mean((0, 1, 2)), atol=1e-6)


def test_embed_flattened_works_in_a_functional_model(create_layer):
    backbone, images = create_layer("Conv4")
    inputs = keras.Input(IMAGE_SHAPE)
    model = keras.Model(inputs, backbone.embed_flattened(inputs))
    assert model(images, training=True).shape == (6, 64)
    assert backbone.blocks[0].norm.mean.numpy().any()


def test_layer_rejects_another_dtype():
    with pytest.raises(ValueError, match="received dtype='mixed_bfloat16'"):
        models.Conv4(dtype="mixed_bfloat16")


def test_network_summary_lists_blocks_shapes_and_parameter_counts():
    lines = []
    network = models.Network(models.Conv4(), 5)
    network.summary(image_size=32, line_length=100, print_fn=lines.append)
    summary = "".join(lines)
    assert summary.count("(ConvBatchNorm)") == 4
    for expected in ("(None, 16, 16, 64)", "(None, 2, 2, 64)", "(None, 64)", "(None, 5)"):
        assert expected in summary
    assert f"Total params: {27 * 64 + 3 * 9 * 64 * 64 + 4 * 4 * 64 + 65 * 5:,}" in summary
