"""The flags that select and fit a model, which the `predict` and `evaluate` commands share."""

import importlib
import logging
from pathlib import Path
from typing import Any

from absl import flags

from plml_tf.data.sources.reader import MAX_LOGGED_CLASSES
from plml_tf.data.sources.reader_options import READER_CHOICES, ReaderOptions
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.serving.few_shot_model import FewShotModel
from plml_tf.serving.inputs import read_support_set
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.onnx_assets import can_predict_without_tensorflow
from plml_tf.settings import command_line
from plml_tf.utils import files

_log = logging.getLogger(__name__)


def define_model_flags(flag_values: flags.FlagValues) -> None:
    """Defines --model, --support, --unlabeled, --head, --transductive and the reader's flags."""
    for name, text in {
        "model": "A run's export, or a saved classifier.",
        "support": "Class directories or a label table. Default: the classes of the training.",
        "unlabeled": "A directory of unlabeled images to learn from.",
        "head": "A head to use instead of the export's default. docs/predict.md lists them.",
    }.items():
        flags.DEFINE_string(name, None, text, flag_values)
    flags.DEFINE_boolean("transductive", False, "Also learn from the queries.", flag_values)
    define_reader_flags(flag_values)


def define_reader_flags(flag_values: flags.FlagValues) -> None:
    """Defines the flags that `get_reader_options` reads."""
    for name, choices in READER_CHOICES.items():
        flags.DEFINE_string(name, choices[0], f"As data.{name}: {', '.join(choices)}.", flag_values)


def get_reader_options(arguments: Any) -> ReaderOptions:
    return ReaderOptions(**{name: arguments[name].value for name in READER_CHOICES}, prefix="--")


def get_flag_paths(arguments: Any, *names: str) -> dict[str, Path]:
    """Returns the paths of those of the flags `names` that are set, by name."""
    return {name: Path(value).expanduser() for name in names if (value := arguments[name].value)}


def check_model_flags(arguments: Any, *input_names: str) -> None:
    """Raises `UserError` for invalid model flags, or a missing path in the flags `input_names`.

    It does not import TensorFlow. --model must be set.
    """
    get_reader_options(arguments)
    paths = get_flag_paths(arguments, "model", "support", "unlabeled", *input_names)
    files.restore_interrupted_replace(paths["model"])
    for name, path in paths.items():
        if not path.exists():
            raise UserError(f"--{name}={arguments[name].value} does not exist.")
    has_classes = bool(ExportMetadata.read(paths["model"]).class_names)
    needs_support = arguments.unlabeled or arguments.transductive or arguments.head
    if not arguments.support and (needs_support or not has_classes):
        subject = (
            "--unlabeled, --transductive and --head need" if has_classes else "This model needs"
        )
        raise UserError(f"{subject} --support: a directory with examples of each class.")


def load_fitted_model(arguments: Any, failures: list[str]) -> FewShotModel:
    """Loads --model and fits it to any --support, whose errors come before TensorFlow's import."""
    support_set = None
    if arguments.support:
        options = get_reader_options(arguments)
        support_set = read_support_set(arguments.support, None, arguments.unlabeled, options)
    path = Path(arguments.model).expanduser()
    needs_graph = support_set or ("save" in arguments and arguments.save)
    onnx_only = not needs_graph and can_predict_without_tensorflow(ExportMetadata.read(path))
    if not onnx_only:
        with command_line.suppress_native_logs():
            importlib.import_module("plml_tf.serving.loaded_model")
    model = FewShotModel(path, arguments.head, onnx_only)
    if support_set:
        model.fit_support_set(support_set, failures)
    else:
        names = format_truncated_list(list(map(str, model.classes)), MAX_LOGGED_CLASSES)
        _log.info("The model has %d classes: %s.", len(model.classes), names)
    return model
