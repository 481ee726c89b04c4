"""Resolves each training stage's method and settings."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from plml_tf import meta, pretrain
from plml_tf.data.splits import TrainingData
from plml_tf.errors import require_choice
from plml_tf.models.backbones import BACKBONES
from plml_tf.training.method import Method
from plml_tf.training.optimizers import OPTIMIZERS
from plml_tf.training.schedules import SCHEDULES

type Methods = dict[str, type[Method]]
# For each stage, a `method` and the defaults that override that method's own.
type StageDefaults = Mapping[str, dict[str, Any]]

SHARDED_SETTINGS = ("batch_size", "episodes_per_step")

_METHOD_REGISTRIES = {"pretrain": pretrain.METHODS, "meta": meta.METHODS}
_SETTING_REGISTRIES: dict[str, Mapping[str, Any]] = {"optimizer": OPTIMIZERS, "schedule": SCHEDULES}
# The papers' learning rates suit random initialization, and would destroy pretrained weights.
_FINETUNING_DEFAULTS = {"optimizer": "adam", "learning_rate": 2e-5, "weight_decay": 0.0}

_log = logging.getLogger(__name__)


def get_stage_method(config: ConfigDict, stage: str) -> type[Method] | None:
    """Returns the class that `{stage}.method` names, or None for "none".

    Raises:
        UserError: If the stage's method, optimizer or schedule is not registered.
    """
    for name, choices in _SETTING_REGISTRIES.items():
        if (value := config[stage].get(name)) is not None:
            require_choice(f"{stage}.{name}", value, choices)
    registry = _METHOD_REGISTRIES[stage]
    require_choice(f"{stage}.method", config[stage].method, ["none", *registry])
    return registry.get(config[stage].method)


def get_stage_methods(config: ConfigDict) -> Methods:
    """Returns the method of each stage that has one, in training order."""
    methods = {stage: get_stage_method(config, stage) for stage in _METHOD_REGISTRIES}
    return {stage: method for stage, method in methods.items() if method}


def resolve_stage_settings(
    config: ConfigDict, data: TrainingData, num_replicas: int, overrides: Sequence[StageDefaults]
) -> list[str]:
    """Replaces each stage's section of `config` by exactly the settings that its method reads.

    An explicit value has the highest priority, then `overrides` from last to first, and then the
    method's default.

    Returns:
        The names of the settings that had explicit values.
    """
    methods, explicit_names = get_stage_methods(config), []
    for stage in _METHOD_REGISTRIES:
        explicit = {name: value for name, value in config[stage].items() if value is not None}
        method_name = explicit["method"]
        defaults = {"method": method_name}
        if stage in methods:
            defaults |= _get_method_defaults(config, stage, data, num_replicas)
            for override in overrides:
                if override.get(stage, {}).get("method") == method_name:
                    defaults |= override[stage]
            if config.validate_every is not None:
                explicit.setdefault("validate_every", config.validate_every)
        for name in sorted(explicit.keys() - defaults.keys()):
            _log.warning("%s.method=%s does not use %s.%s.", stage, method_name, stage, name)
        settings = {name: explicit.get(name, default) for name, default in defaults.items()}
        config[stage] = ConfigDict(settings)
        explicit_names += [f"{stage}.{name}" for name in explicit]
    return explicit_names


def _get_method_defaults(
    config: ConfigDict, stage: str, data: TrainingData, num_replicas: int
) -> dict[str, Any]:
    """Returns the defaults of a stage's method, with batch sizes rounded up for `num_replicas`."""
    methods = get_stage_methods(config)
    is_semi_supervised = methods.get("pretrain", Method).reads_unlabeled
    defaults = dict(methods[stage].defaults(config.quick, data))
    defaults |= methods[stage].defaults_beside(config.backbone.name, is_semi_supervised)
    if config.backbone.finetune and config.backbone.name not in BACKBONES:
        defaults |= _FINETUNING_DEFAULTS
    for name in defaults.keys() & SHARDED_SETTINGS:
        defaults[name] = math.ceil(defaults[name] / num_replicas) * num_replicas
    return defaults
