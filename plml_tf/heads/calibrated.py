"""Temperature scaling of a head's logits."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from plml_tf.heads.head import Head, Task, compute_mean_shots, mask_absent_classes
from plml_tf.heads.inference_mode import format_temperature_key
from plml_tf.heads.learner import Learner


class Temperature(NamedTuple):
    """T = `floor` + `per_shot` / shots, because a prototype's variance falls with the shots."""

    floor: float = 1.0
    per_shot: float = 0.0

    @staticmethod
    def from_two_points(
        one_shot_temperature: float, k_shot_temperature: float, shots: int
    ) -> Temperature:
        """Fits the curve to the temperatures at 1 shot and at `shots` shots."""
        slope = (one_shot_temperature - k_shot_temperature) / (1 - 1 / shots) if shots > 1 else 0.0
        # The lower bound keeps T positive for any number of shots.
        floor = max(k_shot_temperature - slope / shots, k_shot_temperature / 2)
        return Temperature(floor, one_shot_temperature - floor)

    def evaluate(self, shots: Any) -> Any:
        """Returns T for `shots`, which is a number, an array or a tensor."""
        return self.floor + self.per_shot / shots


def get_temperature_key(head: Head) -> str:
    """Returns the `format_temperature_key` of `head`."""
    return format_temperature_key(head.name, head.inference)


def calibrate_learner(learner: Learner, temperatures: Mapping[str, Sequence[float]]) -> Learner:
    """Returns `learner` with `calibrate_head` applied to each head."""
    heads = [calibrate_head(head, temperatures) for head in learner.heads]
    return dataclasses.replace(learner, heads=heads)


def calibrate_head(head: Head, temperatures: Mapping[str, Sequence[float]]) -> Head:
    """Wraps `head` with its entry of `temperatures`, or with T = 1 if it has none."""
    return CalibratedHead(head, Temperature(*temperatures.get(get_temperature_key(head), ())))


class CalibratedHead(Head):
    """Divides the logits of `head` by a temperature, which preserves their argmax."""

    def __init__(self, head: Head, temperature: Temperature) -> None:
        self.name = head.name
        self.inference = head.inference
        self.reads_pixels = head.reads_pixels
        self.assumes_balance = head.assumes_balance
        self.max_classes = head.max_classes
        self.max_images = head.max_images
        self._head = head
        self._temperature = temperature

    def logits(self, task: Task) -> tf.Tensor:
        return self.compute_outputs(task)["logits"]

    def compute_outputs(self, task: Task) -> dict[str, tf.Tensor]:
        temperature = self._temperature.evaluate(compute_mean_shots(task.labels))
        outputs = self._head.compute_outputs(task)
        logits = mask_absent_classes(outputs["logits"] / temperature, task.labels)
        return outputs | {"logits": logits}
