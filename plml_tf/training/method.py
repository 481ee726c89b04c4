"""The interface between a training method and the training loop."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from plml_tf.data.augmentation import Augmenter, FeatureAugmenter
from plml_tf.data.splits import TrainingData
from plml_tf.distribute.worker_group import get_worker_group
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.prototypes import Prototypes
from plml_tf.models.network import Network
from plml_tf.training.checkpoints import Arrays, read_variables

Batch = dict[str, tf.Tensor]
Metrics = dict[str, tf.Tensor]


def filter_images(batch: Batch) -> Batch:
    """Returns the entries of `batch` that hold images: those of rank 4 or more."""
    return {name: tensor for name, tensor in batch.items() if tensor.shape.rank >= 4}


class Method:
    """A training algorithm: its variables, its batches and its loss.

    Attributes:
        settings: The config's `pretrain` or `meta` section, with `defaults` filled in.
        layers: The layers that are trained and saved, by name. A subclass adds its own.
        state: Other variables that a checkpoint must hold, by name.
        worker_group: The workers of the strategy in whose scope the method was constructed.
        supports_ablations: Whether `eval.ablations` and `eval.max_picks` apply to it.
        supports_own_classes: Whether it can be the `meta.method` of `task=own_classes`.
        reads_unlabeled: Whether it samples from `data.unlabeled`.
        independent_rows: Whether the loss is a mean over the batch's first axis, so that the loop
            may compute it per row. A variable that it assigns is then updated once per step, to
            the mean of the rows' values.
        image_fields: The entries of `sample_indices` that hold store indices of images.
    """

    supports_ablations = False
    supports_own_classes = False
    reads_unlabeled = False
    independent_rows = False
    image_fields: tuple[str, ...] = ()

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        self.network = network
        self.data = data
        self.settings = settings
        self.seed = seed
        self.worker_group = get_worker_group(tf.distribute.get_strategy())
        self.layers: dict[str, keras.Layer] = network.get_named_layers()
        self.state: dict[str, keras.Variable] = {}

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        """Returns every setting that the method reads: the paper's, or a laptop's if `quick`."""
        return {
            "steps": 20_000,
            "optimizer": "sgd",
            "learning_rate": 0.01,
            "schedule": "cosine",
            "weight_decay": 5e-4,
            "average_decay": 0.0,
            "keep_best": True,
            "validate_every": 500,
            "view": "none",
            "flip": True,
            "operations": 3,
        }

    @classmethod
    def defaults_beside(cls, backbone: str, pretrained_on_unlabeled: bool) -> dict[str, Any]:
        """Returns the overrides of `defaults` that depend on the backbone or the pretraining."""
        return {}

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        """Raises `UserError` if `settings` do not suit `data`. It runs before any stage starts."""

    @classmethod
    def get_max_ways(cls, settings: Any) -> int | None:
        """Returns the maximum number of classes that its heads can score, or None for no limit."""
        return None

    def train(self, run_loop: Callable[[], Arrays]) -> Arrays:
        """Returns the trained weights by their checkpoint keys. `run_loop` runs the `Trainer`."""
        return run_loop()

    @property
    def augmenter(self) -> Augmenter:
        has_images = self.data.labeled.pixels.dtype == np.uint8
        augmenter_class = Augmenter if has_images else FeatureAugmenter
        return augmenter_class(self.settings.flip, self.settings.operations)

    def view(self, images: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        """Applies the augmentation `settings.view` to labeled images `[..., size, size, 3]`."""
        flat_images = tf.reshape(images, [-1, *images.shape[-3:]])
        images_per_row = math.prod(images.shape[1:-3])
        augmenter = dataclasses.replace(self.augmenter, images_per_row=images_per_row)
        return tf.reshape(getattr(augmenter, self.settings.view)(flat_images, key), images.shape)

    def sample_indices(self, step: int) -> dict[str, np.ndarray]:
        """Returns the batch of `step`, as a function of `self.seed` and `step` alone.

        Instead of images, `image_fields` hold their indices in `data.labeled.pixels`. The loop
        shards every entry among the replicas along its first axis.
        """
        raise NotImplementedError

    def sample(self, step: int) -> Mapping[str, np.ndarray]:
        """Returns `sample_indices` with the images loaded. An override runs on the host."""
        pixels = self.data.labeled.pixels
        return {
            name: np.asarray(pixels[values]) if name in self.image_fields else values
            for name, values in self.sample_indices(step).items()
        }

    def phase_starts(self) -> list[int]:
        """Returns the steps at which `sample` changes its names or shapes. Each adds a trace."""
        return []

    def before_phase(self) -> None:
        """Runs at each of `phase_starts`, with the EMA weights assigned. It may assign `state`."""

    def create_views(self, batch: Batch, key: tf.Tensor) -> Batch:
        """Returns the views that `loss` needs, of a sampled batch or of one replica's shard.

        It must compile with XLA, and draw random numbers through `data.random_draws`. The loop
        counts results of rank 4 or more as images.
        """
        return batch

    def augment(self, batch: Batch, key: tf.Tensor) -> Batch:
        """Calls `create_views`. An override runs on the host, on the global batch, without XLA."""
        return self.create_views(batch, key)

    @property
    def supports_device_input(self) -> bool:
        """Whether no host-only hook is overridden."""
        hooks = ("sample", "augment", "view", "augmenter")
        return all(getattr(type(self), hook) is getattr(Method, hook) for hook in hooks)

    def loss(self, batch: Batch, key: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, Metrics]:
        """Returns the mean loss on one replica's shard, and scalar metrics to log.

        It must compile with XLA. `key` is the same on every replica, and `Mode.uniform` draws this
        replica's values from it.
        """
        raise NotImplementedError

    def decays(self, variable: keras.Variable) -> bool:
        """Returns whether weight decay applies to `variable`."""
        return True

    def learner(self) -> Learner:
        """Returns the embedding and the heads to validate, evaluate and export."""
        return Learner(self.network.backbone.embed, [Prototypes()], InferenceMode.INDUCTIVE)

    def create_ablation_heads(
        self, names: Sequence[str], max_picks: Sequence[int]
    ) -> dict[str, Head]:
        """Returns the heads for `eval.ablations` and `eval.max_picks`, by variant name."""
        return {}

    def get_named_weights(self) -> dict[str, keras.Variable]:
        """Returns the variables of `layers` by their checkpoint keys."""
        return {
            f"{layer_name}/{index}_{variable.name}": variable
            for layer_name, layer in self.layers.items()
            for index, variable in enumerate(layer.weights)
        }


class ClosedForm(Method):
    """A method that computes its weights in closed form, without gradient steps."""

    def train(self, run_loop: Callable[[], Arrays]) -> Arrays:
        self.fit()
        return read_variables(self.get_named_weights())

    def fit(self) -> None:
        """Computes and assigns the weights of `layers`."""
        raise NotImplementedError
