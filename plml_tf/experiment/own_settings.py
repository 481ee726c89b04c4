"""Adapts the training and evaluation settings of the task `own_classes` to the user's data."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from plml_tf.data.datasets import LabeledDataset
from plml_tf.data.splits import TrainingData
from plml_tf.evaluation.few_shot import EvaluationProtocol
from plml_tf.experiment.context import RunContext
from plml_tf.pretrain.self_training import MUON_DEFAULTS
from plml_tf.utils import hardware

_GPU_STEP_FACTOR = 10


def resolve_own_stages(context: RunContext, data: TrainingData) -> None:
    """Resolves `pretrain.method=auto`, and then both stages with defaults that suit `data`."""
    settings, optimizer_defaults = context.config.pretrain, {}
    if settings.method == "auto":
        if context.inputs.preset:
            settings.method = "none"
        elif any(settings[name] is not None for name in MUON_DEFAULTS):
            settings.method = "base"  # An explicit learning rate is meant for base's optimizer.
        else:
            method = "self_training" if len(data.unlabeled) >= len(data.labeled) else "base"
            settings.method = context.saved_defaults.get("pretrain", {}).get("method", method)
            optimizer_defaults = MUON_DEFAULTS
    defaults = _compute_stage_defaults(context, data)
    defaults["pretrain"] |= optimizer_defaults
    context.resolve_stages(data, defaults)


def _compute_stage_defaults(context: RunContext, data: TrainingData) -> dict[str, dict[str, Any]]:
    """Returns step counts that grow with the data, up to minutes on a CPU, and episode shapes."""
    config, inputs = context.config, context.inputs
    num_images = len(data.labeled) + len(data.unlabeled)
    step_factor = _GPU_STEP_FACTOR if hardware.has_gpu() else 1

    def clip_steps(steps: float, min_steps: int, max_cpu_steps: int) -> int:
        return int(min(max(steps, min_steps), max_cpu_steps * step_factor))

    # Mirroring turns a "d" into a "b", and the images may contain text.
    shared = {"validate_every": 0, "keep_best": False, "flip": False}
    pretrain: dict[str, Any] = {"steps": clip_steps(4 * len(data.labeled), 200, 4000)}
    if config.pretrain.method == "self_training":
        pretrain = {"steps": clip_steps(num_images / 3, 200, 4000)}
        pretrain |= {"supervised_share": 0.25, "rounds": 6}
    meta: dict[str, Any] = {"ways": 10, "shots": 3, "queries": 7}
    meta["steps"] = clip_steps(num_images / 10, 100, 2000)
    if inputs.is_frozen:
        meta |= {"ways": 20, "steps": clip_steps(num_images / 10, 100, 1000), "base_weight": 0.0}
        meta |= {"optimizer": "adam", "learning_rate": 0.02, "weight_decay": 0.0}
    elif inputs.preset:
        meta |= {"ways": 5, "shots": 2, "queries": 2, "base_weight": 0.0}
        meta["steps"] = clip_steps(num_images / 5, 30, 150)
    return {
        "pretrain": {"method": config.pretrain.method, **shared, **pretrain},
        "meta": {"method": config.meta.method, **shared, **meta},
    }


def shrink_training_episodes(requested: ConfigDict, labeled: LabeledDataset) -> ConfigDict | None:
    """Returns the `meta` settings with episodes that three quarters of the classes can fill.

    Returns None if fewer than two classes have two images.
    """
    class_sizes = np.bincount(labeled.labels)
    class_sizes = np.sort(class_sizes[class_sizes > 1])
    if len(class_sizes) < 2:
        return None
    requested_size = requested.shots + requested.queries
    size = min(int(class_sizes[len(class_sizes) // 4]), requested_size)
    shots = min(max(round(size * requested.shots / requested_size), 1), size - 1)
    ways = min(requested.ways, int((class_sizes >= size).sum()))
    return ConfigDict(requested.to_dict() | {"ways": ways, "shots": shots, "queries": size - shots})


def shrink_protocol(
    images: LabeledDataset, requested: EvaluationProtocol
) -> tuple[LabeledDataset, EvaluationProtocol]:
    """Returns a class-balanced subset of `images`, and `requested` reduced to fit it."""
    num_classes = len(images.class_names)
    class_size = min(requested.largest_shape.images_per_class, *np.bincount(images.labels).tolist())
    ways = min(requested.ways, num_classes)
    shots = [count for count in requested.shots if count < class_size] or [1]
    remaining = class_size - max(shots)
    queries = min(requested.queries, max(remaining // 2, 1))
    is_skewed = bool(requested.dirichlet) and ways * queries <= remaining
    protocol = dataclasses.replace(
        requested,
        ways=ways,
        shots=shots,
        queries=queries,
        dirichlet=requested.dirichlet if is_skewed else 0.0,
        unlabeled=min(requested.unlabeled, remaining - queries * (ways if is_skewed else 1)),
    )
    return images.select_classes(np.arange(num_classes), class_size), protocol
