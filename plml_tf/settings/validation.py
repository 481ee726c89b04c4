"""Validates a config against the table's constraints, and checks combinations of settings."""

from ml_collections import ConfigDict

from plml_tf.constants import MAX_GRAPH_IMAGES
from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.sources.labels import LABELING_HINT
from plml_tf.errors import UserError
from plml_tf.settings.defaults import flatten_dict
from plml_tf.settings.table import SETTINGS


def validate_config(config: ConfigDict) -> None:
    """Raises `UserError` for the first invalid setting. Those that a plug-in adds are skipped."""
    for name, value in flatten_dict(config.to_dict()).items():
        constraint = SETTINGS[name].constraint if name in SETTINGS else None
        if constraint and value is not None and not constraint.is_satisfied(value):
            raise UserError(f"{name} is {value!r}; it must be {constraint.description}.")
    _check_data_paths(config)
    if config.task == "novel_classes":
        check_episode_sizes(config)


def check_episode_sizes(config: ConfigDict) -> None:
    """Raises `UserError` if an episode exceeds `MAX_GRAPH_IMAGES`. An unset count is 0."""
    for section in ("meta", "validation", "eval"):
        ways, shots, queries, unlabeled = (
            config[section].get(name) or 0 for name in ("ways", "shots", "queries", "unlabeled")
        )
        max_shots = max(shots) if isinstance(shots, tuple) else shots
        image_count = ways * (max_shots + queries + unlabeled)
        if image_count > MAX_GRAPH_IMAGES:
            raise UserError(
                f"An episode under {section} has {image_count} images, and the limit is "
                f"{MAX_GRAPH_IMAGES}. Lower {section}.ways={ways}, or the images per class."
            )


def _check_data_paths(config: ConfigDict) -> None:
    for section in ("data", "eval"):
        benchmark = BENCHMARKS.get(config[section].benchmark)
        if benchmark and not (config[section].path or benchmark.default_path):
            raise UserError(f"Give --config.{section}.path. {benchmark.format_instructions()}")
    is_cross_dataset = config.eval.benchmark or config.eval.path
    if is_cross_dataset and (config.eval.split, config.task) != ("novel", "novel_classes"):
        raise UserError(
            "eval.benchmark and eval.path need eval.split=novel and task=novel_classes, but got "
            f"eval.split={config.eval.split} and task={config.task}."
        )
    if not config.data.path and (config.task != "own_classes" or config.data.unlabeled_path):
        hint = f" {LABELING_HINT}" if config.data.unlabeled_path else ""
        raise UserError(
            "data.path is ''; it must be a directory of class directories, a label table or "
            f"tfds:NAME.{hint}"
        )
