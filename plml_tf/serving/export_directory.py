"""An export's files at the time of loading: their identity, and their content for a pickle."""

import dataclasses
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from plml_tf.data.sources.source import compute_file_fingerprint
from plml_tf.errors import UserError
from plml_tf.utils import files


@dataclasses.dataclass(frozen=True)
class ExportDirectory:
    """An absolute `path`, and a `fingerprint` that changes when any file in it does.

    Its pickle holds the files, so it can be loaded on another machine or after retraining.
    """

    path: Path
    fingerprint: tuple[str, ...]

    @classmethod
    def from_path(cls, path: Path) -> ExportDirectory:
        files.restore_interrupted_replace(path)
        path = path.resolve()
        return cls(path, tuple(map(compute_file_fingerprint, _list_files(path))))

    @property
    def is_unchanged(self) -> bool:
        return self == ExportDirectory.from_path(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        contents = {
            file.relative_to(self.path).as_posix(): file.read_bytes()
            for file in _list_files(self.path)
        }
        if not self.is_unchanged:
            raise UserError(
                f"Cannot pickle the classifier: {self.path} was changed or removed after it was "
                "loaded. Use save(), or load it again."
            )
        return _restore_directory, (str(self.path), self.fingerprint, contents)


def _restore_directory(
    path: str, fingerprint: tuple[str, ...], contents: dict[str, bytes]
) -> ExportDirectory:
    """Returns the original directory if it is unchanged, and otherwise a temporary copy."""
    if (original := ExportDirectory(Path(path), fingerprint)).is_unchanged:
        return original
    temp_path = Path(tempfile.mkdtemp(prefix="plml_tf-"))
    for name, content in contents.items():
        (temp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (temp_path / name).write_bytes(content)
    copy = ExportDirectory.from_path(temp_path)
    weakref.finalize(copy, shutil.rmtree, temp_path, ignore_errors=True)
    return copy


def _list_files(directory: Path) -> list[Path]:
    """Lists a SavedModel's files, and not other content that a user has put beside them."""
    patterns = ("*.pb", "variables/*", "assets/*", "assets.extra/*")
    return sorted(path for pattern in patterns for path in directory.glob(pattern))
