"""Whole runs with a GPU's defaults forced on the CPU, checked against the GPU kernel registry."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from plml_tf import experiment
from plml_tf.distribute.strategy import configure_devices
from plml_tf.distribute.worker_group import PerDeviceFunction
from plml_tf.experiment import own_classes
from plml_tf.models.backbones import BACKBONES
from plml_tf.settings.recipes import list_recipes
from plml_tf.training import device_input
from plml_tf.training.device_input import DeviceInput
from plml_tf.training.train_step import TrainStep
from plml_tf.utils import hardware
from tests.support import (
    Conv2,
    create_method,
    create_own_images_config,
    create_tiny_config,
    create_two_devices,
    generate_color_images,
)

GPU_PATH = {"jit_compile": "on", "input_pipeline": "device", "eval.episodes": 2, "eval.shots": (1,)}
ONE_STEP = {"pretrain.steps": 1, "meta.steps": 1, "eval.dirichlet": 0.0, "validate_every": 0}
DEVICE_SETTINGS = {
    **dict.fromkeys(("distribute", "precision", "jit_compile", "input_pipeline"), "auto"),
    "worker_timeout": 1,
    "deterministic": False,
}
RECIPE_SETTINGS = {
    "plml": {"pretrain.supervised_share": 0.0, "meta.pseudo_labels": True},
    "labels_only": {"pretrain.rotations": True, "meta.validate_every": 1},
    "best": {"pretrain.steps": 2, "pretrain.rounds": 1},
    "gp_maml": {"data.labels_per_class": 0, "meta.episodes_per_step": 1},
    "spn": {"meta.unlabeled": 2},
}


@pytest.fixture(scope="module", autouse=True)
def _register_xla_kernels():
    """TensorFlow registers them at the first compilation."""
    tf.function(tf.square, jit_compile=True)(tf.ones([]))


@functools.cache
def list_kernels(operation, device_type):
    registered = kernels.get_registered_kernels_for_op(operation).kernel
    return [kernel for kernel in registered if kernel.device_type in (device_type, "DEFAULT")]


def has_kernel(node, device_type):
    def is_satisfied(constraint):
        value, allowed = node.attr[constraint.name], set(constraint.allowed_values.list.type)
        return not allowed or ({value.type} if value.type else set(value.list.type)) <= allowed

    return any(
        all(map(is_satisfied, kernel.constraint)) for kernel in list_kernels(node.op, device_type)
    )


def find_unsupported_operations(function):
    """Returns the operations of a concrete function that lack a kernel on a GPU."""
    graph = function.graph.as_graph_def()
    library = {definition.signature.name: definition for definition in graph.library.function}

    def visit_nodes(nodes, is_compiled):
        device_type = "XLA_GPU_JIT" if is_compiled else "GPU"
        for node in nodes:
            attributes = [attribute for _, attribute in sorted(node.attr.items())]
            if node.op != "Placeholder" and not has_kernel(node, device_type):
                dtypes = [tf.as_dtype(value.type).name for value in attributes if value.type]
                yield (node.op, device_type, *dtypes)
            for callee in (library[value.func.name] for value in attributes if value.func.name):
                must_compile = callee.attr["_XlaMustCompile"].b
                yield from visit_nodes(callee.node_def, is_compiled or must_compile)

    return set(visit_nodes(graph.node, function.function_def.attr["_XlaMustCompile"].b))


@pytest.fixture
def device_functions(monkeypatch):
    """Collects the concrete functions that train, embed and score."""
    functions = set()
    trace, run_group = PerDeviceFunction._get_concrete_function, DeviceInput._run_group

    def record_trace(*arguments):
        functions.add(function := trace(*arguments))
        return function

    def record_group(pipeline, *arguments):
        metrics = run_group(pipeline, *arguments)
        functions.update(pipeline._loop._list_all_concrete_functions())
        return metrics

    monkeypatch.setattr(PerDeviceFunction, "_get_concrete_function", record_trace)
    monkeypatch.setattr(DeviceInput, "_run_group", record_group)
    monkeypatch.setitem(BACKBONES, "conv2", Conv2)
    return functions


def assert_runs_on_gpu_kernels(config, workdir, functions):
    experiment.run(config, workdir)
    embed = tf.saved_model.load(str(workdir / "export")).signatures["embed"]
    assert np.isfinite(
        embed(images=tf.constant(generate_color_images(1, 2)[0]))["embeddings"]
    ).all()
    assert any("loss/total" in str(function.structured_outputs) for function in functions)
    assert set().union(*map(find_unsupported_operations, functions)) == set()


def test_find_unsupported_operations_reports_a_missing_xla_kernel():
    resize = tf.function(lambda x: tf.image.resize(x, [2, 2], antialias=True), jit_compile=True)
    function = resize.get_concrete_function(tf.TensorSpec([1, 4, 4, 3]))
    assert find_unsupported_operations(function) == {
        ("ScaleAndTranslate", "XLA_GPU_JIT", "float32")
    }


def test_recipe_settings_cover_every_recipe():
    assert list_recipes().keys() == {*RECIPE_SETTINGS, "own_images", "demo"}  # demo is plml.


@pytest.mark.parametrize("recipe", RECIPE_SETTINGS)
def test_recipe_runs_on_the_gpu_path(image_directory, tmp_path, device_functions, recipe):
    settings = GPU_PATH | ONE_STEP | {"backbone.name": "conv2"} | RECIPE_SETTINGS[recipe]
    config = create_tiny_config(image_directory, f"{recipe}:quick", **settings)
    assert_runs_on_gpu_kernels(config, tmp_path, device_functions)


def test_own_images_runs_on_the_gpu_path(
    image_directory, tiny_preset, tmp_path, device_functions, monkeypatch
):
    monkeypatch.setitem(
        own_classes._MIN_HELD_OUT_TOTAL, "features", 1
    )  # Every fold compiles the same step.
    config = create_own_images_config(
        tiny_preset, image_directory, **GPU_PATH, data__labels_per_class=3
    )
    assert_runs_on_gpu_kernels(config, tmp_path, device_functions)


def test_resized_preset_runs_on_the_gpu_path(
    image_directory, tiny_preset, tmp_path, device_functions
):
    settings = {"backbone.name": tiny_preset, "backbone.input_size": 24}
    config = create_tiny_config(
        image_directory, "labels_only:quick", **GPU_PATH | ONE_STEP | settings
    )
    assert_runs_on_gpu_kernels(config, tmp_path, device_functions)


@pytest.mark.parametrize("is_resident", [True, False])
@pytest.mark.parametrize("name", ["flexmatch", "ep"])
def test_step_on_two_replicas_has_gpu_kernels(monkeypatch, name, is_resident):
    if not is_resident:
        monkeypatch.setattr(device_input, "_MAX_RESIDENT_BYTES", 0)
    device_config = dataclasses.replace(create_two_devices(), use_xla=True, input_on_device=True)
    with device_config.strategy.scope():
        method = create_method(name, Conv2, episodes_per_step=2)
    pipeline = DeviceInput(
        method, "test", TrainStep(method, device_config, 0.0, 0.0), device_config
    )
    pipeline._loop = pipeline._loop.get_concrete_function  # It is traced and not run.
    function = next(pipeline.feed_steps(range(1), [1])).run([0.1])
    assert "_XlaMustCompile" in str(function.graph.as_graph_def().library)
    assert find_unsupported_operations(function) == set()


def test_configure_devices_disables_tensor_float_during_a_run():
    is_enabled = tf.config.experimental.tensor_float_32_execution_enabled
    with configure_devices(**DEVICE_SETTINGS):
        assert not is_enabled()
    assert is_enabled()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (True, True)),
        ({"jit_compile": "off"}, (False, False)),
        ({"input_pipeline": "host"}, (True, False)),
        ({"deterministic": True}, (False, False)),
    ],
)
def test_configure_devices_chooses_xla_and_device_input_on_a_gpu(monkeypatch, settings, expected):
    calls = []
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(tf.config.experimental, "enable_op_determinism", lambda: calls.append(1))
    settings = DEVICE_SETTINGS | settings
    with configure_devices(**settings) as device_config:
        assert (device_config.use_xla, device_config.input_on_device) == expected
    assert bool(calls) == settings["deterministic"]
