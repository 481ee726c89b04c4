"""The heads that `eval.extra_heads` names: training-free ones and plug-ins."""

import logging
from collections.abc import Mapping, Sequence

import tensorflow as tf

from plml_tf.data.datasets import ImageArray
from plml_tf.errors import UserError, require_choice
from plml_tf.heads.calibrated import CalibratedHead, Temperature, get_temperature_key
from plml_tf.heads.head import EXTRA_HEADS, Head, Task
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.training_free import TRAINING_FREE_HEADS

_RESERVED_NAMES = (
    *InferenceMode,
    "serving_default",
    "embed",
    "classify",
    "classify_bytes",
    "backbone_features",
)

_log = logging.getLogger(__name__)


def get_extra_heads(names: Sequence[str]) -> dict[str, Head]:
    """Returns the registered heads by name. Raises `UserError` for an unknown or reserved one."""
    registry = TRAINING_FREE_HEADS | EXTRA_HEADS
    for name in names:
        require_choice("A name in eval.extra_heads", name, registry)
        if name in _RESERVED_NAMES:
            raise UserError(
                f"eval.extra_heads has {name!r}, which is the name of a signature of the export. "
                "Register the head under another name."
            )
    return {name: registry[name] for name in names}


def rename_heads(heads: Mapping[str, Head]) -> list[Head]:
    """Returns the heads named by their keys, since two instances of a class share its `name`."""
    renamed: list[Head] = [CalibratedHead(head, Temperature()) for head in heads.values()]
    for name, head in zip(heads, renamed, strict=True):
        head.name = name
    return renamed


def calibrate_heads(
    heads: Mapping[str, Head], temperatures: Mapping[str, Sequence[float]]
) -> dict[str, Head]:
    """Applies to each head the temperature that was fitted to it after `rename_heads`."""
    return {
        name: CalibratedHead(head, Temperature(*temperatures.get(get_temperature_key(renamed), ())))
        for (name, head), renamed in zip(heads.items(), rename_heads(heads), strict=True)
    }


def select_exportable_heads(
    heads: Sequence[Head], learner: Learner, inputs: ImageArray
) -> list[Head]:
    """Returns the heads that can be traced for any number of classes, as a signature requires.

    Args:
        inputs: The input of `learner.embed`, `[n, ...]`. Only its shape is read.
    """

    def trace_head(head: Head, batch: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        features = (batch if head.reads_pixels else learner.embed(batch))[None]
        unlabeled = features if head.inference == InferenceMode.SEMI_SUPERVISED else None
        return head.compute_probabilities(Task(features, labels, features, unlabeled))

    specs = tf.TensorSpec([None, *inputs.shape[1:]]), tf.TensorSpec([1, None, None])
    exportable = []
    for head in heads:
        try:
            if head.name in EXTRA_HEADS:
                tf.function(trace_head).get_concrete_function(head, *specs)
        except Exception as error:  # A plug-in can raise anything.
            _log.warning(
                "The head %r is scored but not exported, because tracing it for an unknown number "
                "of classes failed: %s",
                head.name,
                str(error).strip().rpartition("\n")[2].strip(),
            )
        else:
            exportable.append(head)
    return exportable
