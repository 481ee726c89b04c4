"""The heads of the MAML family, which adapt the network to a task and run it on the queries.

Except for `logits` and `compute_outputs`, the functions take one episode: images
`[n, size, size, 3]` with the support set first, and the support set's one-hot labels.
"""

import dataclasses
import functools
from collections.abc import Callable

import tensorflow as tf

from plml_tf.constants import MAX_GRAPH_IMAGES
from plml_tf.heads.head import Head, Task, map_episodes
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.inner_loop import BATCH_STATISTICS, InnerLoop
from plml_tf.heads.picking import pick_adaptively
from plml_tf.heads.tpn import TPNHead
from plml_tf.models.layers import Mode


@dataclasses.dataclass(frozen=True)
class MAMLHead(Head):
    """Normalizes the queries with the support set's statistics, so that they are independent."""

    name: str
    inner_loop: InnerLoop

    inference = InferenceMode.INDUCTIVE
    reads_pixels = True

    @property
    def max_classes(self) -> int:  # type: ignore[override]
        return self.inner_loop.head.units

    def logits(self, task: Task) -> tf.Tensor:
        return map_episodes(self.classify_episode, task, num_outputs=2)[0]

    def classify_episode(
        self, support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor
    ) -> list[tf.Tensor]:
        """Returns the queries' logits and picks, both `[queries, classes]`.

        A query's pick is its one-hot pseudo-label if it joined the support set, and otherwise 0.
        """
        weights = self.inner_loop.adapt(support, labels)
        images = tf.concat([support, query], 0)
        support_size = tf.shape(support)[0]
        is_support = tf.range(tf.shape(images)[0]) < support_size
        mode = dataclasses.replace(BATCH_STATISTICS, statistics_mask=is_support)
        features = self.inner_loop.compute_features(weights, images, mode)
        logits = self.inner_loop.compute_logits(weights, features, labels)[support_size:]
        return [logits, tf.zeros_like(logits)]


class TransductiveMAMLHead(MAMLHead):
    """Normalizes the queries with their own batch statistics, as the papers do."""

    inference = InferenceMode.TRANSDUCTIVE

    def classify_episode(
        self, support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor
    ) -> list[tf.Tensor]:
        # With fewer queries than classes, their statistics would remove the class signal.
        return tf.cond(
            tf.shape(query)[0] < tf.maximum(tf.shape(labels)[1], 2),
            lambda: MAMLHead.classify_episode(self, support, labels, query),
            lambda: self.classify_query_batch(support, labels, query),
        )

    def classify_query_batch(
        self, support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor
    ) -> list[tf.Tensor]:
        """Computes `classify_episode` when there are enough queries for batch statistics."""
        logits = compute_query_logits(self.inner_loop, tf.concat([support, query], 0), labels)
        return [logits, tf.zeros_like(logits)]


@dataclasses.dataclass(frozen=True)
class GPMAMLHead(TransductiveMAMLHead):
    """Adapts, pseudo-labels the queries, and adapts again with the picks (GP-MAML, Algorithm 1).

    Attributes:
        graph: The head that pseudo-labels the queries. If None, the adapted linear head does, as
            in the paper's ablations.
        pick: Maps the query scores and the support labels to the picks.
    """

    graph: TPNHead | None = None
    pick: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = pick_adaptively

    max_images = MAX_GRAPH_IMAGES

    def classify_query_batch(
        self, support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor
    ) -> list[tf.Tensor]:
        images = tf.concat([support, query], 0)
        if self.graph is None:
            scores = compute_query_logits(self.inner_loop, images, labels)
        else:
            features = compute_graph_features(self.inner_loop, images, labels)
            scores = self.graph.compute_scores(features, labels)[tf.shape(labels)[0] :]
        picks = self.pick(scores, labels)
        return [compute_query_logits(self.inner_loop, images, labels, picks), picks]

    def compute_outputs(self, task: Task) -> dict[str, tf.Tensor]:
        logits, picks = map_episodes(self.classify_episode, task, num_outputs=2)
        return {"logits": logits, "picks": picks}


def compute_query_logits(
    inner_loop: InnerLoop,
    images: tf.Tensor,
    labels: tf.Tensor,
    picks: tf.Tensor | None = None,
    mode: Mode = BATCH_STATISTICS,
    update_statistics: bool = False,
) -> tf.Tensor:
    """Adapts to the support set and any `picks`, and returns the logits `[queries, classes]`.

    The queries run as one batch in `mode`. `update_statistics` applies to the adaptation.
    """
    support_size = tf.shape(labels)[0]
    adapt = functools.partial(
        inner_loop.adapt, update_statistics=update_statistics, gradient_dtype=mode.gradient_dtype
    )
    if picks is None:
        weights = adapt(images[:support_size], labels)
    else:
        weights = adapt(images, tf.concat([labels, picks], 0), masked=True)
    features = inner_loop.compute_features(weights, images[support_size:], mode)
    return inner_loop.compute_logits(weights, features, labels)


def compute_graph_features(
    inner_loop: InnerLoop, images: tf.Tensor, labels: tf.Tensor, mode: Mode = BATCH_STATISTICS
) -> tf.Tensor:
    """Embeds all `images` as one batch `[n, width]`, with the backbone adapted to the support."""
    weights = inner_loop.get_initial_weights()
    if inner_loop.backbone_learning_rate:
        support = images[: tf.shape(labels)[0]]
        weights = inner_loop.adapt(support, labels, gradient_dtype=mode.gradient_dtype)
    return inner_loop.compute_features(weights, images, mode)
