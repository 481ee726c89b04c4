"""TPN's head: label propagation over a graph with a learned length scale per image."""

import dataclasses

import tensorflow as tf

from plml_tf.constants import MAX_GRAPH_IMAGES
from plml_tf.heads.graph import Propagator, compute_neighbor_affinity
from plml_tf.heads.head import Head, Task, map_episodes
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.inner_loop import BATCH_STATISTICS
from plml_tf.models.length_scales import LengthScales


@dataclasses.dataclass(frozen=True)
class TPNHead(Head):
    """Uses F = (I - alpha S)^-1 Y as the logits (GP-MAML, equations 5 to 7).

    Attributes:
        length_scales: The graph construction module. It always normalizes with the statistics
            of the episode.
    """

    length_scales: LengthScales
    num_neighbors: int
    alpha: float

    name = "tpn"
    inference = InferenceMode.TRANSDUCTIVE
    max_images = MAX_GRAPH_IMAGES

    def compute_scores(self, features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Returns F `[n, classes]` for one episode, whose first images have one-hot `labels`."""
        scaled = features / self.length_scales(features, mode=BATCH_STATISTICS)
        affinity = compute_neighbor_affinity(scaled[None], self.num_neighbors)
        seeds = tf.pad(labels, [[0, tf.shape(features)[0] - tf.shape(labels)[0]], [0, 0]])
        # Each image is its own neighbor, so every degree is at least 1.
        return Propagator(affinity, self.alpha, epsilon=0.0).propagate(seeds[None])[0]

    def logits(self, task: Task) -> tf.Tensor:
        def score_queries(
            support: tf.Tensor, labels: tf.Tensor, query: tf.Tensor
        ) -> list[tf.Tensor]:
            scores = self.compute_scores(tf.concat([support, query], 0), labels)
            return [scores[tf.shape(labels)[0] :]]

        return map_episodes(score_queries, task)[0]
