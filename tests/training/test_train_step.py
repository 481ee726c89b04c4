"""One gradient step: its arithmetic, and its agreement across compilers, devices and dtypes."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from plml_tf.distribute.strategy import DeviceConfig, create_device_config
from plml_tf.errors import UserError
from plml_tf.models.backbones import Conv4
from plml_tf.training.checkpoints import read_variables
from plml_tf.training.train_step import TrainStep
from plml_tf.utils import hardware
from tests.agreement import assert_agreement, compute_max_error, randomize_pixels
from tests.support import (
    METHODS,
    SHORT_RESNET,
    SMALL_RESNET,
    Conv2,
    create_method,
    create_two_devices,
    generate_color_images,
    get_first_batch,
)

ONE_DEVICE = DeviceConfig(tf.distribute.get_strategy())
WITH_XLA = DeviceConfig(ONE_DEVICE.strategy, use_xla=True)
RESNET_WITHOUT_DROPOUT = functools.partial(SHORT_RESNET, dropout=0.0)


def run_step(name, device_config, backbone=Conv2, seed=0, **overrides):
    """Returns the loss, and the change of each weight and of the method's state, by name."""
    with device_config.strategy.scope():
        method = create_method(name, backbone, **{"threshold": 0.3, **overrides})
    randomize_pixels(method, seed)
    optimizer = "muon" if name == "self_training" else "sgd"
    train_step = TrainStep(
        method, device_config, weight_decay=1e-3, average_decay=0.9, optimizer=optimizer
    )
    variables = method.get_named_weights() | method.state
    initial_values = read_variables(variables)
    metrics = train_step.step(*get_first_batch(method), tf.constant(0.1))
    updates = {
        name: value - initial_values[name] for name, value in read_variables(variables).items()
    }
    assert metrics["loss/total"] > 0.1
    return updates | {"loss": float(metrics["loss/total"])}


def assert_same_step(name, device_config, backbone=Conv2, **overrides):
    """Compares a step on `devices` with one on a single device without XLA."""
    assert_agreement(
        lambda seed: run_step(name, device_config, backbone, seed, **overrides),
        lambda seed: run_step(name, ONE_DEVICE, backbone, seed, **overrides),
    )


@pytest.mark.parametrize("decay_norms", [True, False])
def test_sgd_step_matches_nesterov_momentum_l2_decay_and_ema_warmup(decay_norms):
    method = create_method("fixmatch", decay_norms=decay_norms)
    weights = method.get_named_weights()
    variables = {name: variable for name, variable in weights.items() if variable.trainable}
    # The gradient of this loss is 1 everywhere.
    method.loss = lambda *_: (sum(tf.reduce_sum(variable) for variable in variables.values()), {})
    train_step = TrainStep(method, ONE_DEVICE, weight_decay=0.5, average_decay=0.2)
    expected = {name: np.float64(variable.numpy()) for name, variable in variables.items()}
    for _ in range(3):
        train_step.step(*get_first_batch(method), tf.constant(0.1))

    for key, weight in expected.items():
        decay = 0.5 if decay_norms or weight.ndim > 1 else 0.0
        velocity, average = 0.0, weight
        for ema_decay in (1 / 10, 2 / 11, 0.2):
            gradient = 1 + decay * weight
            velocity = 0.9 * velocity + gradient
            weight = weight - 0.1 * (gradient + 0.9 * velocity)
            average = ema_decay * average + (1 - ema_decay) * weight
        np.testing.assert_allclose(variables[key], weight, atol=1e-5)
        np.testing.assert_allclose(train_step.read_ema_weights()[key], average, atol=1e-5)


def test_adam_step_matches_its_formula():
    method = create_method("maml")
    bias = method.layers["head"].bias
    method.loss = lambda *_: (tf.reduce_sum(bias**2), {})
    train_step = TrainStep(method, ONE_DEVICE, 0.0, 0.0, optimizer="adam")
    weight, first_moment, second_moment = np.float64(bias.numpy()), 0.0, 0.0
    for step in (1, 2, 3):
        train_step.step(*get_first_batch(method), tf.constant(0.01))
        gradient = 2 * weight
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        weight -= 0.01 * first_moment / (1 - 0.9**step) / np.sqrt(second_moment / (1 - 0.999**step))
    np.testing.assert_allclose(bias, weight, atol=1e-5)


def test_muon_step_orthogonalizes_kernel_gradients():
    method = create_method("proto", Conv2)
    kernel, bias = method.network.backbone.blocks[1].kernel, method.network.classifier.bias
    gradient = np.random.default_rng(0).normal(size=(576, 64)) * np.linspace(1, 10, 64)
    method.loss = lambda *_: (
        tf.reduce_sum(kernel * np.float32(gradient).reshape(kernel.shape))
        + 7 * tf.reduce_sum(bias),
        {},
    )
    initial_values = kernel.numpy(), bias.numpy()
    TrainStep(method, ONE_DEVICE, 0.5, 0.0, "muon").step(
        *get_first_batch(method), tf.constant(0.01)
    )
    update = (initial_values[0] * (1 - 0.01 * 0.5) - kernel.numpy()).reshape(576, 64) / (
        0.01 * 0.2 * 24
    )
    left_vectors, singular_values, right_vectors = np.linalg.svd(gradient, full_matrices=False)
    singular_values /= np.linalg.norm(singular_values)
    for _ in range(5):
        singular_values = (
            3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
        )
    np.testing.assert_allclose(update, left_vectors * singular_values @ right_vectors, atol=1e-3)
    np.testing.assert_allclose(
        initial_values[1] - bias.numpy(), 0.01, atol=1e-5
    )  # Adam's first step.


@pytest.mark.parametrize(
    ("name", "backbone"),
    [*((name, Conv2) for name in METHODS if name != "readout"), ("ep", RESNET_WITHOUT_DROPOUT)],
)
def test_xla_step_matches_uncompiled_step(name, backbone):
    # XLA draws different random numbers, so the comparison is without dropout.
    assert_same_step(name, WITH_XLA, backbone, transformer_dropout=0.0)


def test_xla_step_matches_second_order_gradients_over_several_episodes():
    assert_same_step("boil", WITH_XLA, SHORT_RESNET, episodes_per_step=2)


def test_second_order_graph_has_no_ambiguous_onednn_fusion():
    """oneDNN fuses BiasAddGrad with any filter gradient of its input, even a dependent one."""
    method = create_method("boil", SHORT_RESNET, episodes_per_step=1)
    step = TrainStep(method, ONE_DEVICE, 0.0, 0.0).step
    operations = step.get_concrete_function(*get_first_batch(method), 0.1).graph.get_operations()
    kernels = [op.inputs[2].op for op in operations if op.type == "Conv2DBackpropFilter"]
    biases = [op.inputs[0].op for op in operations if op.type == "BiasAddGrad"]
    assert max(map(kernels.count, biases)) < 2


@pytest.mark.parametrize(("name", "backbone"), [("plml_ep", SHORT_RESNET), ("boil", Conv4)])
def test_xla_step_in_bfloat16_updates_every_kernel(name, backbone):
    device_config = DeviceConfig(ONE_DEVICE.strategy, tf.bfloat16, use_xla=True)
    updates = run_step(name, device_config, backbone)
    assert all(
        np.isfinite(update).all() and update.any() for update in select_kernel_updates(updates)
    )


def test_xla_inference_matches_eager_inference():
    embed, image = Conv4().embed, generate_color_images(1, 1)[0]
    signature = [tf.TensorSpec([None, 16, 16, 3], tf.uint8)]
    compiled = tf.function(embed, input_signature=signature, jit_compile=True)
    np.testing.assert_allclose(compiled(image), embed(image), atol=1e-5)


def select_kernel_updates(updates):
    return [update for name, update in updates.items() if name.endswith("kernel")]


@pytest.mark.parametrize("name", ["flexmatch", "plml_ep", "maml"])
def test_bfloat16_step_has_the_direction_of_float32_step(name):
    # Rounding could change noise dropout's order, or move a confidence past a threshold.
    exact, rounded = (
        run_step(name, DeviceConfig(ONE_DEVICE.strategy, dtype), noise_dropout=False, threshold=0.0)
        for dtype in (tf.float32, tf.bfloat16)
    )
    assert rounded["loss"] == pytest.approx(exact["loss"], rel=0.05)
    expected, actual = (
        np.concatenate(select_kernel_updates(step), axis=None) for step in (exact, rounded)
    )
    assert expected @ actual > 0.8 * np.linalg.norm(expected) * np.linalg.norm(actual)


@pytest.mark.parametrize(
    ("name", "backbone"),
    [("base", Conv2), ("flexmatch", SMALL_RESNET), ("semco", Conv2), ("self_training", Conv2)],
)
def test_pretraining_step_on_two_replicas_matches_one_replica(name, backbone):
    assert_same_step(name, create_two_devices(), backbone)


@pytest.mark.parametrize("name", ["plml_ep", "gp_boil", "mpl"])
def test_step_with_one_episode_per_replica_matches_one_replica(name):
    assert_same_step(name, create_two_devices(), episodes_per_step=2)


def test_step_with_two_episodes_per_replica_matches_one_replica():
    assert_same_step("ep", create_two_devices(), episodes_per_step=4)


@pytest.mark.parametrize("use_xla", [False, True])
def test_sequential_rows_match_parallel_rows(monkeypatch, use_xla):
    device_config = DeviceConfig(ONE_DEVICE.strategy, use_xla=use_xla)
    parallel_updates = run_step("proto", device_config, episodes_per_step=2)
    monkeypatch.setattr("plml_tf.training.train_step._MAX_PARALLEL_ROW_SIZE", 0)
    assert (
        compute_max_error(run_step("proto", device_config, episodes_per_step=2), parallel_updates)
        < 1e-5
    )


def test_step_rejects_a_batch_not_divisible_by_num_replicas():
    with pytest.raises(UserError, match="multiples of 2"):
        run_step("plml_ep", create_two_devices())


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_auto_precision_follows_cpu_flags(monkeypatch, has_bfloat16):
    monkeypatch.setattr(
        hardware, "read_cpu_flags", lambda: {"avx512_bf16" if has_bfloat16 else "avx2"}
    )
    assert create_device_config("auto").dtype == (tf.bfloat16 if has_bfloat16 else tf.float32)
    assert create_device_config("float32") == ONE_DEVICE
