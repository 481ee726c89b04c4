"""The trainer's checkpoints, validation, divergence check and schedules."""

import contextlib
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.errors import UserError
from plml_tf.training.checkpoints import read_variables, select_by_prefix
from plml_tf.training.optimizers import OPTIMIZERS
from plml_tf.training.schedules import SCHEDULES
from plml_tf.training.trainer import Trainer, TrainerConfig
from plml_tf.utils import files
from tests.support import SHORT_RESNET, Conv2, assert_same_arrays, create_method

CONFIG = TrainerConfig(
    8, 0.05, average_decay=0.9, keep_best=True, validate_every=2, checkpoint_every=4
)


def train_method(method, directory, validate=lambda: 0.0, **overrides):
    config, device_config = (
        dataclasses.replace(CONFIG, **overrides),
        DeviceConfig(tf.distribute.get_strategy()),
    )
    return Trainer("test", method, config, device_config, directory / "state.npz", validate).run(
        directory
    )


@pytest.mark.parametrize(
    ("name", "backbone"),
    [("flexmatch", Conv2), ("self_training", Conv2), ("plml_ep", SHORT_RESNET)],
)
def test_trainer_resumes_to_the_uninterrupted_state(tmp_path, name, backbone):
    def run_stage(directory, accuracies):
        method = create_method(
            name, backbone, threshold=0.3, steps=8, supervised_share=0.25, rounds=2
        )
        return train_method(method, tmp_path / directory, lambda: accuracies.pop(0))

    expected = run_stage("uninterrupted", [1.0, 3.0, 2.0, 2.5])
    with contextlib.suppress(IndexError):  # It fails at step 6, two steps after a checkpoint.
        run_stage("resumed", [1.0, 3.0])
    assert_same_arrays(run_stage("resumed", [2.0, 2.5]), expected)
    assert_same_arrays(
        files.read_arrays(tmp_path / "resumed/state.npz"),
        files.read_arrays(tmp_path / "uninterrupted/state.npz"),
    )


@pytest.mark.parametrize(("keep_best", "expected_index"), [(True, 1), (False, 3)])
def test_trainer_validates_and_returns_ema_weights(tmp_path, keep_best, expected_index):
    method, validated_weights = create_method("proto", Conv2), []

    def validate():
        validated_weights.append(read_variables(method.get_named_weights()))
        return [1.0, 3.0, 2.0, 2.5][len(validated_weights) - 1]

    assert_same_arrays(
        train_method(method, tmp_path, validate, keep_best=keep_best),
        validated_weights[expected_index],
    )
    state = files.read_arrays(tmp_path / "state.npz")
    assert_same_arrays(select_by_prefix("best", state), validated_weights[1])
    assert_same_arrays(
        select_by_prefix("weights", state) | select_by_prefix("average", state),
        validated_weights[-1],
    )


def test_validation_does_not_affect_training(tmp_path):
    with_validation, without_validation = (
        train_method(
            create_method("proto", Conv2),
            tmp_path / str(period),
            keep_best=False,
            validate_every=period,
        )
        for period in (2, 0)
    )
    assert_same_arrays(with_validation, without_validation)


def test_trainer_reports_the_step_of_a_nan_loss_and_keeps_the_last_checkpoint(tmp_path):
    method = create_method("proto", Conv2)
    sample, loss = method.sample, method.loss
    method.sample = lambda step: sample(step) | {"factor": np.float32([np.nan if step == 6 else 1])}
    method.loss = lambda batch, *arguments: (loss(batch, *arguments)[0] * batch["factor"][0], {})
    with pytest.raises(UserError, match="at test step 7"):
        train_method(method, tmp_path)
    state = files.read_arrays(tmp_path / "state.npz")
    assert state["progress/step"] == 4
    assert all(np.isfinite(array).all() for array in state.values())


def test_plateau_schedule_ends_the_stage_at_the_fourth_plateau(tmp_path):
    accuracies = [50.0] * 100
    overrides = {"steps": 99, "schedule": "plateau", "validate_every": 1}
    train_method(create_method("proto", Conv2), tmp_path, accuracies.pop, **overrides)
    assert len(accuracies) == 100 - 45
    state = files.read_arrays(tmp_path / "state.npz")
    assert state["optimizer/1"] == pytest.approx(0.05 * 0.001)  # The last learning rate.


def test_trainer_uses_a_registered_optimizer_and_a_warmup_from_zero(tmp_path, monkeypatch):
    def create_warmup(learning_rate, num_steps):
        return keras.optimizers.schedules.CosineDecay(
            0.0, num_steps - 2, warmup_target=learning_rate, warmup_steps=2
        )

    monkeypatch.setitem(OPTIMIZERS, "plain_sgd", lambda weight_decay: keras.optimizers.SGD())
    monkeypatch.setitem(SCHEDULES, "warmup", create_warmup)
    method = create_method("proto", Conv2)
    bias = method.network.classifier.bias
    method.loss = lambda *_: (tf.reduce_sum(bias), {})
    initial_bias = bias.numpy()
    train_method(method, tmp_path, steps=4, optimizer="plain_sgd", schedule="warmup")
    np.testing.assert_allclose(initial_bias - bias, 0.05 * (0 + 0.5 + 1 + 0.5), rtol=1e-5)


def test_failed_checkpoint_write_keeps_the_previous_file(tmp_path):
    def write_until_disk_is_full():
        with files.write_atomically(tmp_path / "state.npz") as temp_path:
            temp_path.write_text("half")
            raise OSError("No space left on device")

    files.write_arrays(tmp_path / "state.npz", {"step": 1})
    with pytest.raises(OSError, match="No space"):
        write_until_disk_is_full()
    assert files.read_arrays(tmp_path / "state.npz") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["state.npz"]
