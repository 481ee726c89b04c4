"""Checks the path that a classifier is saved to, without importing TensorFlow."""

import importlib.util
from pathlib import Path

from plml_tf.errors import UserError
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.utils.outputs import OverwritePolicy, check_output

# By suffix: the extra that converts to a format, and the modules that it installs.
_EXTRAS = {
    ".tflite": ("litert", ["ai_edge_litert"]),
    ".onnx": ("onnx", ["onnx", "onnxruntime", "tf2onnx"]),
}


def is_converted_file(path: Path) -> bool:
    """Returns whether `path` names a LiteRT or ONNX file, and not a SavedModel directory."""
    return path.suffix.lower() in _EXTRAS


def get_labels_path(path: Path) -> Path:
    return path.with_suffix(".labels.txt")


def format_labels(class_names: list[str]) -> bytes:
    """Returns the content of a labels file: one UTF-8 line per class."""
    for name in class_names:
        if name.splitlines() != [name]:
            raise UserError(f"The class name {name!r} is not one line, as a labels file requires.")
    return "".join(f"{name}\n" for name in class_names).encode(errors="surrogateescape")


def check_save_path(path: Path, policy: OverwritePolicy, quantize: bool = False) -> None:
    """Raises `UserError` for a missing converter, or if saving would erase a user's files."""
    if is_converted_file(path):
        _require_extra(path)
        check_output(path, policy)
        check_output(get_labels_path(path), policy)
        return
    if quantize:
        raise UserError(f"--quantize needs a path that ends in {' or '.join(_EXTRAS)}, not {path}.")
    # No policy allows this, because saving replaces the whole directory.
    if path.is_dir() and any(path.iterdir()) and not _is_saved_classifier(path):
        raise UserError(
            f"{path} is not empty and is not a saved classifier, so saving would erase files. "
            f"Use a new directory, such as {path / 'classifier'}."
        )
    check_output(path, policy, is_directory=True)


def check_labels_file(path: Path, class_names: list[str], policy: OverwritePolicy) -> None:
    """Raises `UserError` if a file of the other format shares the labels, and they would change."""
    content, labels_path = format_labels(class_names), get_labels_path(path)
    if policy is OverwritePolicy.OVERWRITE or not labels_path.is_file():
        return
    for suffix in _EXTRAS.keys() - {path.suffix.lower()}:
        if path.with_suffix(suffix).exists() and labels_path.read_bytes() != content:
            raise UserError(
                f"{labels_path} lists the different classes of {path.with_suffix(suffix)}. Use "
                "another name, or pass --overwrite (overwrite=True in Python)."
            )


def _require_extra(path: Path) -> None:
    extra, modules = _EXTRAS[path.suffix.lower()]
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"Saving {path} needs {', '.join(missing)}, from the extra `{extra}`: in the checkout, "
            f"run pip install '.[{extra}]'."
        )


def _is_saved_classifier(path: Path) -> bool:
    try:
        return ExportMetadata.read(path).inductive_head is None
    except UserError:
        return False
