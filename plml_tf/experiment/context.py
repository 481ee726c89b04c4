"""The state that both tasks and the outputs of a run share."""

import itertools
import logging
from typing import Any

from ml_collections import ConfigDict

from plml_tf.data.splits import TrainingData
from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.errors import UserError
from plml_tf.experiment.run_inputs import RunInputs
from plml_tf.experiment.stage_settings import (
    SHARDED_SETTINGS,
    Methods,
    StageDefaults,
    get_stage_methods,
    resolve_stage_settings,
)
from plml_tf.experiment.stages import StageRunner
from plml_tf.experiment.workdir import Workdir
from plml_tf.settings.defaults import FORMAT_3_RULES, LEGACY_RULES, STAGES

_log = logging.getLogger(__name__)


class RunContext:
    """One run's settings, inputs, work directory and devices.

    Attributes:
        config: The run's own copy, in which the automatic settings are resolved.
        eval_store: The store of the images that the few-shot scores come from.
        pretrained_workdir: That of `pretrained_from`, until its weights have been copied.
        saved_defaults: The stage defaults that the run began with. They override today's.
        notes: Sentences about the run's data and decisions, for the report.
    """

    def __init__(self, config: ConfigDict, workdir: Workdir, devices: DeviceConfig) -> None:
        self.config, self.workdir, self.devices = config, workdir, devices
        self.worker_group = devices.worker_group
        self.stages = StageRunner(workdir, devices, config.seed, config.checkpoint_every)
        self.inputs = RunInputs(config, self.worker_group)
        self.eval_store = self.inputs.store
        self.notes: list[str] = []
        self.saved_defaults = workdir.read_stage_defaults()
        self.pretrained_workdir = None
        if config.pretrained_from and not workdir.has_finished("pretrain"):
            self.pretrained_workdir = workdir.open_other(config.pretrained_from)
            pretrained_defaults = self.pretrained_workdir.read_stage_defaults()
            self.saved_defaults["pretrain"] = pretrained_defaults.get("pretrain", {})
        self._explicit_settings: list[str] = []

    @property
    def methods(self) -> Methods:
        return get_stage_methods(self.config)

    @property
    def is_legacy(self) -> bool:
        """Whether the run began under format 1 or 2, whose folds and model selection it keeps."""
        return self.config.data.rules_version == LEGACY_RULES

    @property
    def has_current_rules(self) -> bool:
        """Whether the run began after format 3. If not, it keeps that format's candidates."""
        return self.config.data.rules_version > FORMAT_3_RULES

    @property
    def eval_digest(self) -> str | None:
        """The digest of `eval_store`, or None if that is the training data's store."""
        return None if self.eval_store is self.inputs.store else self.eval_store.digest

    @property
    def record(self) -> dict[str, Any]:
        """The content of config.json, which identifies the run."""
        digests = self.inputs.get_digests()
        return {**digests, "chosen": self._explicit_settings, **self.config.to_dict()}

    def add_note(self, sentence: str) -> None:
        """Logs `sentence` and adds it to the report."""
        _log.info("%s", sentence)
        self.notes.append(sentence)

    def resolve_stages(self, data: TrainingData, task_defaults: StageDefaults) -> None:
        """Resolves `config.pretrain` and `config.meta` for training on `data`."""
        self._explicit_settings = resolve_stage_settings(
            self.config, data, self.devices.num_replicas, [task_defaults, self.saved_defaults]
        )

    def require_divisible_batches(self) -> None:
        """Raises `UserError` if a stage that has yet to train cannot shard its batch evenly."""
        num_replicas = self.devices.num_replicas
        for stage, name in itertools.product(STAGES, SHARDED_SETTINGS):
            size = self.config[stage].get(name, 0)
            is_copied = stage == "pretrain" and self.pretrained_workdir is not None
            if size % num_replicas and not (is_copied or self.workdir.has_finished(stage)):
                raise UserError(
                    f"{stage}.{name}={size} is not divisible by num_replicas={num_replicas}. Set "
                    f"it to a multiple of {num_replicas}, or set --config.distribute=off."
                )
