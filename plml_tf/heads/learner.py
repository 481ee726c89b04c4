"""A trained few-shot classifier, shared by validation, evaluation and export."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from plml_tf.heads.head import Head
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.propagation import LabelPropagation, SemiSupervisedPropagation
from plml_tf.heads.prototypes import Prototypes


@dataclasses.dataclass(frozen=True)
class Learner:
    """An embedding function and the heads that classify its outputs.

    Attributes:
        embed: Maps images `[n, size, size, 3]` in [0, 255] to `[n, width]`, each independently.
        heads: One head per inference mode that the method supports.
        trained_for: The inference mode that validation evaluates.
    """

    embed: Callable[[tf.Tensor], tf.Tensor]
    heads: list[Head]
    trained_for: InferenceMode

    @property
    def main_head(self) -> Head:
        """The head whose inference mode is `trained_for`."""
        return next(head for head in self.heads if head.inference == self.trained_for)


def create_standard_heads(propagation: LabelPropagation) -> list[Head]:
    """Returns the heads of the PLML paper's three inference modes."""
    return [Prototypes(), propagation, SemiSupervisedPropagation(**vars(propagation))]
