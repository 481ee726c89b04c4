"""The device input pipeline gives the host pipeline's update, on any number of replicas."""

import dataclasses
import functools

import numpy as np
import pytest
import tensorflow as tf

from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.errors import UserError
from plml_tf.meta.plml import Proto
from plml_tf.training import device_input
from plml_tf.training.device_input import DeviceInput
from plml_tf.training.train_step import TrainStep
from plml_tf.training.trainer import Trainer, TrainerConfig
from plml_tf.utils import files
from tests.agreement import assert_agreement, randomize_pixels
from tests.support import METHODS, Conv2, assert_same_arrays, create_method, create_two_devices

HOST = DeviceConfig(tf.distribute.get_strategy())
DEVICE = dataclasses.replace(HOST, input_on_device=True)
SETTINGS = {
    "base": {"rotations": True},
    "flexmatch": {"threshold": 0.3},
    "self_training": {"supervised_share": 0.25, "rounds": 2},
    "ep": {"episodes_per_step": 2, "view": "strong"},
}


def train_method(name, device_config, directory, seed=0, steps=4):
    """Trains the method `name`, and returns its last checkpoint."""
    with device_config.strategy.scope():
        method = create_method(name, Conv2, steps=4, **SETTINGS.get(name, {}))
    randomize_pixels(method, seed)
    config = TrainerConfig(steps, 0.01, schedule="constant", average_decay=0.9, checkpoint_every=3)
    Trainer("test", method, config, device_config, directory / "state.npz", None).run(directory)
    return files.read_arrays(directory / "state.npz")


@pytest.fixture(scope="module")
def assert_matches_host(tmp_path_factory):
    @functools.cache
    def train_on_host(name, seed):
        return train_method(name, HOST, tmp_path_factory.mktemp(name), seed)

    def compare_with_host(name, device_config, steps_on_host=0):
        def train_on_devices(seed):
            directory = tmp_path_factory.mktemp(name)
            if steps_on_host:
                train_method(name, HOST, directory, seed, steps_on_host)
            return train_method(name, device_config, directory, seed)

        assert_agreement(train_on_devices, functools.partial(train_on_host, name))

    return compare_with_host


def test_device_input_resumes_a_host_checkpoint_across_phases(assert_matches_host):
    assert_matches_host("self_training", DEVICE, steps_on_host=1)


def test_device_input_matches_the_host_under_xla(assert_matches_host):
    assert_matches_host("flexmatch", dataclasses.replace(DEVICE, use_xla=True))


@pytest.mark.parametrize(
    ("name", "use_xla", "is_resident"),
    [("base", False, False), ("flexmatch", False, True), ("ep", True, True)],
)
def test_device_input_matches_the_host_on_two_replicas(
    assert_matches_host, monkeypatch, name, use_xla, is_resident
):
    if not is_resident:
        monkeypatch.setattr(device_input, "_MAX_RESIDENT_BYTES", 0)
    device_config = dataclasses.replace(create_two_devices(), use_xla=use_xla, input_on_device=True)
    assert_matches_host(name, device_config)


def create_pipeline(method, device_config):
    return DeviceInput(method, "test", TrainStep(method, device_config, 0.0, 0.0), device_config)


def test_sample_inputs_sends_each_replica_the_indices_of_its_shard():
    device_config = create_two_devices()
    with device_config.strategy.scope():
        method = create_method("flexmatch", Conv2)
    pipeline = create_pipeline(method, device_config)
    resident_images = device_config.strategy.experimental_local_results(pipeline.resident_images)
    for replica_id, inputs in pipeline.sample_inputs(range(3, 5), 2).items():
        indices = inputs.batch["unlabeled"]
        assert (indices.shape, indices.dtype) == ((2, 4), np.int32)
        expected = method.sample(4)["unlabeled"][replica_id::2]
        np.testing.assert_array_equal(resident_images[replica_id].numpy()[indices[1]], expected)
        assert resident_images[replica_id].backing_device.endswith(f"CPU:{replica_id}")


def test_feed_steps_ends_a_group_at_every_period_and_phase():
    method = create_method("flexmatch", Conv2, steps=60, supervised_share=0.5)
    groups = create_pipeline(method, DEVICE).feed_steps(range(7, 60), (25, 0, 40))
    assert [group.steps.stop for group in groups] == [25, 30, 40, 50, 60]


def test_trainer_keeps_an_overridden_augment_on_the_host(tmp_path, monkeypatch):
    class Inverted(Proto):
        def augment(self, batch, key):
            inverted = tf.numpy_function(np.invert, [batch["episodes"]], tf.uint8)
            return batch | {"episodes": tf.ensure_shape(inverted, batch["episodes"].shape)}

    monkeypatch.setitem(METHODS, "inverted", Inverted)
    assert_same_arrays(
        train_method("inverted", DEVICE, tmp_path / "device", steps=1),
        train_method("inverted", HOST, tmp_path / "host", steps=1),
    )


def test_trainer_names_the_batch_size_when_memory_runs_out(tmp_path):
    method = create_method("base", Conv2)
    # 1.1 petabytes exceed the address space, so the allocation fails at once.
    method.loss = lambda _, key, __: (tf.random.stateless_uniform([2**24] * 2, key)[0, 0], {})
    trainer = Trainer(
        "pretrain", method, TrainerConfig(1, 0.01), DEVICE, tmp_path / "state.npz", None
    )
    with pytest.raises(UserError, match=r"out of memory in a step with pretrain\.batch_size=4"):
        trainer.run(tmp_path)
