"""The semi-supervised prototypical network (Ren et al., 2018)."""

from typing import Any

from plml_tf.data.splits import TrainingData
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.prototypes import Prototypes, SoftKMeans
from plml_tf.meta.protonet import ProtoNet
from plml_tf.meta.semi_supervised import SemiSupervisedEpisodic


class SPN(SemiSupervisedEpisodic, ProtoNet):
    """L = CE(queries), with prototypes refined by one step of soft k-means."""

    head = SoftKMeans()

    @classmethod
    def defaults(cls, quick: bool, data: TrainingData) -> dict[str, Any]:
        return super().defaults(quick, data) | {
            "steps": 3000 if quick else 200_000,
            "schedule": "cosine" if quick else "slow_halves",
            "validate_every": 500 if quick else 2000,
            "weight_decay": 5e-5,
            "queries": 5,
        }

    def learner(self) -> Learner:
        heads = [Prototypes(), self.head]
        return Learner(self.network.backbone.embed_flattened, heads, InferenceMode.SEMI_SUPERVISED)
