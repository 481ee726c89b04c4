"""Runs a training stage, or loads its final weights if it has finished."""

import contextlib
import dataclasses
import logging
import random
from collections.abc import Callable, Iterator

from ml_collections import ConfigDict

from plml_tf.data.splits import TrainingData
from plml_tf.distribute.strategy import DeviceConfig
from plml_tf.experiment.workdir import Workdir
from plml_tf.heads.learner import Learner
from plml_tf.models.backbones import Backbone
from plml_tf.models.network import Network
from plml_tf.training.checkpoints import Arrays, assign_variables
from plml_tf.training.method import Method
from plml_tf.training.trainer import Trainer, TrainerConfig
from plml_tf.utils import randomness

# Returns a function that scores the learner's current weights.
type ValidatorFactory = Callable[[Learner], Callable[[], float]]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StageRunner:
    """Creates networks and trains them, with checkpoints and events in `workdir`."""

    workdir: Workdir
    devices: DeviceConfig
    seed: int
    checkpoint_every: int

    def create_network(self, create_backbone: Callable[[], Backbone], num_classes: int) -> Network:
        with self._enter_initializer_scope("network"):
            return Network(create_backbone(), num_classes)

    def run_stage(
        self,
        name: str,
        method_class: type[Method],
        network: Network,
        data: TrainingData,
        settings: ConfigDict,
        create_validator: ValidatorFactory | None = None,
    ) -> Method:
        """Returns the method with its final weights. `name` names the stage's files."""
        with self._enter_initializer_scope(name):
            method = method_class(network, data, settings, self.seed)
        weights_path = self.workdir.get_weights_path(name)
        if not self.workdir.has_finished(name):
            weights = method.train(lambda: self._run_trainer(name, method, create_validator))
            self.workdir.save_arrays(weights_path, weights)
        assign_variables(method.get_named_weights(), self.workdir.load_arrays(weights_path))
        return method

    @contextlib.contextmanager
    def _enter_initializer_scope(self, purpose: str) -> Iterator[None]:
        """Makes new variables distributed, and their values a function of `seed` and `purpose`.

        Keras initializers draw their seeds from `random`, whose state is restored on exit.
        """
        caller_state = random.getstate()
        random.seed(int(randomness.derive_seed(self.seed, purpose)[0]))
        try:
            with self.devices.strategy.scope():
                yield
        finally:
            random.setstate(caller_state)

    def _run_trainer(
        self, name: str, method: Method, create_validator: ValidatorFactory | None
    ) -> Arrays:
        settings = {"checkpoint_every": self.checkpoint_every, **method.settings}
        fields = dataclasses.fields(TrainerConfig)
        trainer_config = TrainerConfig(**{field.name: settings[field.name] for field in fields})
        validate = None
        if trainer_config.validate_every and create_validator:
            validate = create_validator(method.learner())
        _log.info("%s: %s, %d steps.", name, method.settings.method, trainer_config.steps)
        checkpoint_path = self.workdir.get_checkpoint_path(name)
        trainer = Trainer(name, method, trainer_config, self.devices, checkpoint_path, validate)
        return trainer.run(self.workdir.events / name)
