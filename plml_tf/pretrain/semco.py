"""SemCo (Nassar et al., 2021): co-training of a classifier and a semantic head."""

from typing import Any

import keras
import tensorflow as tf

from plml_tf.data.splits import TrainingData
from plml_tf.models.layers import build_dense
from plml_tf.models.network import Network
from plml_tf.pretrain.class_vectors import compute_label_groups, load_class_vectors
from plml_tf.pretrain.fixmatch import FixMatch, PseudoLabels
from plml_tf.training.losses import compute_cross_entropy
from plml_tf.training.method import Batch, Metrics


class SemCo(FixMatch):
    """L = FixMatch's + (w / 3) mean[m_e CE(o, y~)] + w L_sem, for a `semantic_weight` w.

    L_sem = mean d(g, e_y) + mean[m_e d(g, e^)] + mean[m d(g, e_y^)], where g is the semantic head's
    output, e_c is the vector of class c and d is the cosine distance. The first mean is over
    labeled images and the others over strong views. m masks the classifier's pseudo-label y^, and
    m_e the semantic head's, which is a class y~ and a vector e^.
    """

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        vectors = load_class_vectors(data.labeled.class_names, settings.class_vectors)
        groups = compute_label_groups(vectors, settings.group_distance)
        self.layers["semantic_head"] = build_dense(network.backbone.width, vectors.shape[1])
        # They are checkpointed, so a resumed run keeps them even if their source has changed.
        for name, array in (("vectors", vectors), ("same_group", groups[:, None] == groups)):
            self.state[name] = keras.Variable(array.astype("float32"), trainable=False)

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        common_defaults = super().defaults(quick, data) | {
            "class_vectors": "hf://sentence-transformers/all-MiniLM-L6-v2",
            "semantic_weight": 3.0,
            "semantic_threshold": 0.7,
            "group_distance": 0.0,
        }
        paper_defaults = {"steps": 307_200, "unlabeled_ratio": 3, "weight_decay": 5e-4}
        return common_defaults if quick else common_defaults | paper_defaults

    @classmethod
    def check(cls, settings: Any, data: TrainingData) -> None:
        super().check(settings, data)
        load_class_vectors(data.labeled.class_names, settings.class_vectors)

    def compute_feature_loss(
        self, features: Batch, labels: tf.Tensor, pseudo_labels: PseudoLabels | None
    ) -> tuple[tf.Tensor, Metrics]:
        loss, metrics = super().compute_feature_loss(features, labels, pseudo_labels)
        vectors, weight = tf.convert_to_tensor(self.state["vectors"]), self.settings.semantic_weight
        embeddings = {
            view_name: tf.nn.l2_normalize(self.layers["semantic_head"](view_features), -1)
            for view_name, view_features in features.items()
        }
        label_vectors = tf.gather(vectors, labels)
        semantic_loss = _compute_cosine_distance(embeddings["labeled_images"], label_vectors)
        if pseudo_labels is not None:
            weak, strong = tf.stop_gradient(embeddings["weak_views"]), embeddings["strong_views"]
            semantic_labels, targets = self._predict_semantic_labels(weak)
            semantic_loss += _compute_cosine_distance(strong, targets, semantic_labels.weights)
            targets = tf.gather(vectors, pseudo_labels.classes)
            semantic_loss += _compute_cosine_distance(strong, targets, pseudo_labels.weights)
            logits = self.network.classifier(features["strong_views"])
            metrics["loss/co_training"] = compute_cross_entropy(logits, *semantic_labels)
            metrics["pseudo_labels/semantic_share"] = tf.reduce_mean(semantic_labels.weights)
            loss += weight / 3 * metrics["loss/co_training"]
        return loss + weight * semantic_loss, metrics | {"loss/semantic": semantic_loss}

    def _predict_semantic_labels(self, embeddings: tf.Tensor) -> tuple[PseudoLabels, tf.Tensor]:
        """Pseudo-labels unit `embeddings` `[n, width]` by their most similar class group.

        Returns:
            That group's most similar class y~ with its mask m_e, and e^ `[n, width]`: the
            normalized, softmax-weighted mean of the group's vectors.
        """
        vectors = tf.convert_to_tensor(self.state["vectors"])
        same_group = tf.convert_to_tensor(self.state["same_group"])
        cosines = tf.matmul(embeddings, vectors, transpose_b=True)
        group_scores = cosines @ same_group / tf.reduce_sum(same_group, 0)
        group_mask = tf.gather(same_group, tf.argmax(group_scores, -1))
        probabilities = tf.nn.softmax(tf.where(group_mask > 0, cosines, tf.float32.min))
        is_accepted = tf.reduce_max(group_scores, -1) >= self.settings.semantic_threshold
        classes = tf.argmax(probabilities, -1, tf.int32)
        pseudo_labels = PseudoLabels(classes, tf.cast(is_accepted, tf.float32))
        return pseudo_labels, tf.nn.l2_normalize(probabilities @ vectors, -1)


def _compute_cosine_distance(
    embeddings: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor | float = 1.0
) -> tf.Tensor:
    """Returns the weighted cosine distance of unit vectors, averaged including zero weights."""
    return tf.reduce_mean(weights * (1 - tf.reduce_sum(embeddings * targets, -1)))
