"""FlexMatch (Zhang et al., 2021): FixMatch with lower thresholds for poorly learned classes."""

from typing import Any

import keras
import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.models.network import Network
from plml_tf.pretrain.fixmatch import FixMatch
from plml_tf.pretrain.labeled import gather_from_replicas

_NO_PREDICTION = -1


class FlexMatch(FixMatch):
    """w = 1[q >= threshold * beta / (2 - beta)], where beta_c = n_c / max(n_none, max n).

    `state["memory"]` holds each unlabeled image's last confident prediction. n_c counts those of
    class c, and n_none the images without one. Without `threshold_warmup`, n_none is excluded.
    """

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        # int64, because TensorFlow does not place int32 variables on a GPU.
        self.state["memory"] = keras.Variable(
            keras.initializers.Constant(_NO_PREDICTION),
            shape=(len(data.unlabeled),),
            dtype="int64",
            trainable=False,
            aggregation="only_first_replica",
        )

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        overrides = {} if quick else {"steps": 400_000}
        return super().defaults(quick, data) | overrides | {"threshold_warmup": not quick}

    def accept(
        self, confidence: tf.Tensor, predictions: tf.Tensor, indices: tf.Tensor
    ) -> tf.Tensor:
        threshold = self.settings.threshold
        memory = tf.convert_to_tensor(self.state["memory"])
        num_bins = 1 + len(self.data.labeled.class_names)
        bin_indices = memory - _NO_PREDICTION
        counts = tf.math.unsorted_segment_sum(tf.ones(memory.shape), bin_indices, num_bins)
        max_count = tf.reduce_max(counts if self.settings.threshold_warmup else counts[1:])
        beta = tf.gather(tf.math.divide_no_nan(counts[1:], max_count), predictions)
        is_accepted = confidence >= threshold * beta / (2 - beta)

        confident_predictions = tf.where(confidence >= threshold, predictions, _NO_PREDICTION)
        # The maximum resolves duplicates in a batch identically on every replica. It uses float32,
        # since a GPU has no int64 kernels for all-gathers or segment reductions.
        updates = tf.math.unsorted_segment_max(
            gather_from_replicas(tf.cast(confident_predictions, tf.float32)),
            gather_from_replicas(indices),
            memory.shape[0],
        )
        updates = tf.cast(tf.maximum(updates, _NO_PREDICTION), tf.int64)
        self.state["memory"].assign(tf.where(updates > _NO_PREDICTION, updates, memory))
        return tf.cast(is_accepted, tf.float32)
