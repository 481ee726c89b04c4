"""The progress of a stage. This module does not import TensorFlow."""

import dataclasses

_MAX_STALLED_VALIDATIONS = 10
_MAX_PLATEAUS = 4


@dataclasses.dataclass
class TrainState:
    """The step and the validation history of a stage. Every field is a checkpoint key."""

    step: int = 0
    best_accuracy: float = -1.0
    stalled_validations: int = 0
    plateaus: int = 0

    def record_validation(self, accuracy: float) -> bool:
        """Records a validation accuracy, and returns whether it is the best so far."""
        is_best = accuracy > self.best_accuracy
        self.best_accuracy = max(accuracy, self.best_accuracy)
        self.stalled_validations = 0 if is_best else self.stalled_validations + 1
        if self.stalled_validations > _MAX_STALLED_VALIDATIONS:
            self.plateaus += 1
            self.stalled_validations = 0
        return is_best

    def get_plateau_factor(self, schedule: str) -> float:
        """Returns the factor by which plateaus scale the learning rate. 0 ends the stage."""
        if schedule != "plateau":
            return 1.0
        return 0.1**self.plateaus if self.plateaus < _MAX_PLATEAUS else 0.0
