"""One gradient step of any method, on any number of replicas."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.errors import UserError
from plml_tf.training.checkpoints import Arrays, add_prefix, read_variables
from plml_tf.training.method import Batch, Method, Metrics, filter_images
from plml_tf.training.optimizers import OPTIMIZERS

# A row with more elements saturates the cores by itself. Such rows run sequentially, so that only
# one row's activations are in memory.
_MAX_PARALLEL_ROW_SIZE = 2**20

IMAGE_COUNT = "image_count"


class TrainStep:
    """An optimizer step with L2 decay, and an exponential moving average (EMA) of the weights.

    Attributes:
        step: The traced function (augmented batch, key, learning rate) -> metrics.
    """

    def __init__(
        self,
        method: Method,
        device_config: DeviceConfig,
        weight_decay: float,
        average_decay: float,
        optimizer: str = "sgd",
    ) -> None:
        self._method = method
        self._device_config = device_config
        self._average_decay = average_decay
        self._trainable_variables = {
            name: variable
            for name, variable in method.get_named_weights().items()
            if variable.trainable
        }
        with device_config.strategy.scope():
            self._optimizer = OPTIMIZERS[optimizer](weight_decay)
            self._optimizer.build(list(self._trainable_variables.values()))
            self._ema_variables = {
                name: keras.Variable(variable.numpy(), trainable=False)
                for name, variable in self._trainable_variables.items()
                if average_decay
            }
        self._weight_decay = 0.0 if self._optimizer.weight_decay else weight_decay
        self.step = tf.function(
            self._run_step, jit_compile=device_config.compiles_step, autograph=False
        )

    def get_checkpoint_variables(self) -> dict[str, keras.Variable]:
        """Returns every variable that the next step depends on, by its checkpoint key."""
        slots = enumerate(self._optimizer.variables)
        return {
            **add_prefix("weights", self._method.get_named_weights()),
            **add_prefix("state", self._method.state),
            **add_prefix("average", self._ema_variables),
            **{f"optimizer/{index}": variable for index, variable in slots},
        }

    def read_ema_weights(self) -> Arrays:
        """Returns the method's weights, with the EMA for trainable ones if `average_decay` > 0."""
        return read_variables({**self._method.get_named_weights(), **self._ema_variables})

    def apply_update(
        self,
        load_shard: Callable[..., tuple[Batch, tf.Tensor]],
        arguments: tuple[Any, ...],
        learning_rate: tf.Tensor,
    ) -> Metrics:
        """Traces one step, and returns its metrics. `IMAGE_COUNT` is the number of views.

        Args:
            load_shard: Runs on each replica, and maps `arguments` to its views and the loss's key.
        """
        strategy = self._device_config.strategy
        self._optimizer.learning_rate.assign(learning_rate)
        metrics = strategy.run(
            lambda *values: self._run_replica_step(*load_shard(*values)), arguments
        )
        # Without this warmup, a short run's EMA would be dominated by the initial weights.
        num_updates = tf.cast(self._optimizer.iterations, tf.float32)
        decay = tf.minimum(self._average_decay, num_updates / (num_updates + 9))
        for name, average in self._ema_variables.items():
            average.assign(decay * average + (1 - decay) * self._trainable_variables[name])
        return {name: strategy.reduce("MEAN", value, axis=None) for name, value in metrics.items()}

    def _run_step(self, batch: Batch, key: tf.Tensor, learning_rate: tf.Tensor) -> Metrics:
        def load_shard(batch: Batch, key: tf.Tensor) -> tuple[Batch, tf.Tensor]:
            return {name: _select_shard(name, tensor) for name, tensor in batch.items()}, key

        return self.apply_update(load_shard, (batch, key), learning_rate)

    def _run_replica_step(self, shard: Batch, key: tf.Tensor) -> Metrics:
        num_replicas = self._device_config.num_replicas
        variables = list(self._trainable_variables.values())
        num_rows = next(iter(shard.values())).shape[0]
        # Independent rows need no cross-replica communication, so XLA can compile each separately.
        if self._method.independent_rows and (
            num_rows > 1 or self._device_config.compiles_replicas
        ):
            gradients, metrics = self._compute_gradients_per_row(shard, key)
        else:
            gradients, metrics = self._compute_gradients(shard, key)
        gradients = [
            gradient + self._weight_decay * variable if self._method.decays(variable) else gradient
            for gradient, variable in zip(gradients, variables, strict=True)
        ]
        # The optimizer sums over replicas, and each replica's loss is already a mean.
        self._optimizer.apply([gradient / num_replicas for gradient in gradients], variables)
        image_count = sum(math.prod(views.shape[:-3]) for views in filter_images(shard).values())
        return metrics | {IMAGE_COUNT: tf.constant(num_replicas * image_count, tf.float32)}

    def _compute_gradients(self, batch: Batch, key: tf.Tensor) -> tuple[list[tf.Tensor], Metrics]:
        sources = [variable.value for variable in self._trainable_variables.values()]
        with tf.GradientTape() as tape:
            loss, metrics = self._method.loss(batch, key, self._device_config.dtype)
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return list(map(tf.convert_to_tensor, gradients)), {"loss/total": loss, **metrics}

    def _compute_gradients_per_row(
        self, batch: Batch, key: tf.Tensor
    ) -> tuple[list[tf.Tensor], Metrics]:
        """Averages `_compute_gradients` over the rows, as one replica per row would."""
        layers = self._method.layers.values()
        state = [variable for layer in layers for variable in layer.non_trainable_variables]
        state += self._method.state.values()

        # Without inlining it is traced and optimized once, which is most of MAML's startup time.
        @tf.function(
            autograph=False,
            jit_compile=self._device_config.compiles_replicas or None,
            experimental_attributes={"_noinline": True},
        )
        def process_row(row: Batch, key: tf.Tensor) -> tuple[Any, ...]:
            with keras.StatelessScope() as scope:
                gradients, metrics = self._compute_gradients(row, key)
            values = enumerate(map(scope.get_current_value, state))
            state_updates = {index: value for index, value in values if value is not None}
            return gradients, metrics, state_updates

        row_size = max(math.prod(tensor.shape[1:]) for tensor in batch.values())
        results: list[tuple[Any, ...]] = []
        for row in zip(*(tf.unstack(tensor[:, None]) for tensor in batch.values()), strict=True):
            previous_gradients = results[-1][0] if results else []
            is_sequential = row_size > _MAX_PARALLEL_ROW_SIZE
            with tf.control_dependencies(previous_gradients if is_sequential else []):
                results.append(process_row(dict(zip(batch, row, strict=True)), key))
        gradients, metrics, state_updates = zip(*results, strict=True)
        for index, value in tf.nest.map_structure(_compute_mean, *state_updates).items():
            state[index].assign(value)
        # A NaN loss must stop the run. Any other metric is NaN where a row does not define it.
        loss = _compute_mean(*(row_metrics["loss/total"] for row_metrics in metrics))
        mean_metrics = tf.nest.map_structure(_compute_nanmean, *metrics) | {"loss/total": loss}
        return tf.nest.map_structure(_compute_mean, *gradients), mean_metrics


def _compute_mean(*values: tf.Tensor) -> tf.Tensor:
    """Returns the mean of floating-point `values`, or the first value for other dtypes."""
    return tf.add_n(values) / len(values) if values[0].dtype.is_floating else values[0]


def _compute_nanmean(*values: tf.Tensor) -> tf.Tensor:
    return tf.experimental.numpy.nanmean(tf.stack(values))


def compute_shard_size(name: str, num_rows: int, num_replicas: int) -> int:
    """Returns the rows per replica of the batch entry `name`. Raises `UserError` if uneven."""
    if num_rows % num_replicas:
        raise UserError(
            f"The batch entry {name!r} has {num_rows} rows, which is not divisible by "
            f"num_replicas={num_replicas}. Set pretrain.batch_size and meta.episodes_per_step to "
            f"multiples of {num_replicas}."
        )
    return num_rows // num_replicas


def _select_shard(name: str, global_batch: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    num_replicas = context.num_replicas_in_sync
    if num_replicas == 1:
        return global_batch
    shard_size = compute_shard_size(name, global_batch.shape[0], num_replicas)
    # Interleaved, so that row i of concatenated shards is row i * num_replicas + replica_id of
    # the concatenated entries.
    shards = tf.reshape(global_batch, [shard_size, num_replicas, *global_batch.shape[1:]])
    return shards[:, context.replica_id_in_sync_group]
