"""Atomic writes: a killed process leaves either the old content or the whole new content."""

import contextlib
import ctypes
import json
import os
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a directory, which becomes `target` on success.

    Symbolic links are followed, and an existing `target` keeps its mode. The caller must be the
    only writer of `target`. For paths that a user may edit, see `outputs.write_output`.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    restore_interrupted_replace(target)
    temp_path = target.with_name(f".partial-{target.name}")
    _remove(temp_path)
    try:
        if target.exists():  # A private target's new content is private while it is written too.
            create = temp_path.mkdir if target.is_dir() else temp_path.touch
            create(stat.S_IRWXU)
        yield temp_path
        for path in [temp_path, *temp_path.rglob("*")]:
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temp_path)
        if not target.is_dir():
            temp_path.replace(target)
        elif not _exchange_paths(temp_path, target):
            _replace_directory(temp_path, target)
        _remove(_get_backup_path(target))
    finally:
        _remove(temp_path)


def restore_interrupted_replace(target: Path) -> None:
    """Moves the old directory back if a writer was killed between its two renames."""
    target = target.resolve()
    if not target.exists() and (backup_path := _get_backup_path(target)).is_dir():
        backup_path.rename(target)


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swaps two paths in one system call. Returns False where that is unsupported, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    arguments = (_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
    return renameat2 is not None and renameat2(*arguments) == 0


def _replace_directory(source: Path, target: Path) -> None:
    """Uses two renames, because one cannot replace a directory that is not empty."""
    backup_path = _get_backup_path(target)
    _remove(backup_path)
    try:
        target.rename(backup_path)
        source.rename(target)
    finally:
        restore_interrupted_replace(target)


def _get_backup_path(target: Path) -> Path:
    return target.with_name(f".retired-{target.name}")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    with write_atomically(path) as temp_path:
        temp_path.write_text(json.dumps(content, indent=indent) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        np.savez(file, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as archive:
        return dict(archive)
