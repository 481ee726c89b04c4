"""A closed-form alternative to meta-training: whitened descriptors of the pretrained backbone."""

from typing import Any

import tensorflow as tf

from plml_tf.constants import RandomPurpose
from plml_tf.data.splits import TrainingData
from plml_tf.distribute.inference import BatchedFunction
from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.mixture import Mixture
from plml_tf.models.network import Network
from plml_tf.models.readout import Whitening, compute_descriptors
from plml_tf.training.method import ClosedForm
from plml_tf.utils import randomness

# More images barely change the covariance estimate.
_MAX_IMAGES = 16_384


class Readout(ClosedForm):
    """Fits `Whitening` to the labeled and pseudo-labeled images, and classifies with `Mixture`."""

    def __init__(self, network: Network, data: TrainingData, settings: Any, seed: int) -> None:
        super().__init__(network, data, settings, seed)
        first_image = tf.constant(data.labeled.take(slice(1)))
        self._whitening = Whitening(self._compute_descriptors(first_image).shape[1])
        self.layers["whitening"] = self._whitening

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return {"validate_every": 0, "flip": True, "shrinkage": 2.0, "pseudo_labels": False}

    @classmethod
    def defaults_beside(cls, backbone: str, pretrained_on_unlabeled: bool) -> dict[str, Any]:
        return {"pseudo_labels": pretrained_on_unlabeled}

    def _compute_descriptors(self, images: tf.Tensor) -> tf.Tensor:
        return compute_descriptors(self.network.backbone, images, self.settings.flip)

    def _embed_images(self, images: tf.Tensor) -> tf.Tensor:
        return self._whitening(self._compute_descriptors(images))

    def fit(self) -> None:
        rng = randomness.create_rng(self.seed, RandomPurpose.READOUT)
        labeled = self.data.labeled
        subset = labeled.filter_by_mask(rng.permutation(len(labeled)) < _MAX_IMAGES)
        descriptors = BatchedFunction(self._compute_descriptors, self.worker_group)(
            subset, "readout"
        )
        self._whitening.fit(descriptors, subset.labels, self.settings.shrinkage)

    def learner(self) -> Learner:
        heads: list[Head] = [Mixture(mode) for mode in InferenceMode]
        return Learner(self._embed_images, heads, InferenceMode.TRANSDUCTIVE)
