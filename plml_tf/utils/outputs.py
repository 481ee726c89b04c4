"""Writes to paths that users may edit, without overwriting the users' content.

Each output has a checksum record: a hidden file beside an output file, or inside an output
directory. Content that the record does not list is the user's.
"""

import contextlib
import enum
import hashlib
import itertools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from plml_tf.errors import UserError, format_truncated_list
from plml_tf.utils import files

_RECORD_SUFFIX = ".plml_tf-checksums"
# A file manager creates these when a directory is merely viewed.
_IGNORED_NAMES = {_RECORD_SUFFIX, ".DS_Store", "Thumbs.db", "desktop.ini"}

# SHA-256 digests by path relative to the output. An output file's own path is ".".
_Checksums = dict[str, str]

_log = logging.getLogger(__name__)


class OverwritePolicy(enum.Enum):
    """What happens to existing content that the checksum record does not list.

    Attributes:
        REFUSE: It raises `UserError`.
        BACK_UP_UNRECORDED: As `REFUSE`, but an output without any record is renamed to
            `NAME.backup-N`. Work directories of formats 1 and 2 have no records.
        OVERWRITE: It is replaced.
    """

    REFUSE = enum.auto()
    BACK_UP_UNRECORDED = enum.auto()
    OVERWRITE = enum.auto()

    @classmethod
    def from_flag(cls, overwrite: bool) -> OverwritePolicy:
        return cls.OVERWRITE if overwrite else cls.REFUSE


def check_output(
    path: Path, policy: OverwritePolicy = OverwritePolicy.REFUSE, is_directory: bool = False
) -> None:
    """Raises `UserError` if `write_output` would. Call it before long work starts."""
    if not is_directory and _is_stream(path):
        return
    target = path.resolve()
    files.restore_interrupted_replace(target)
    if target.exists() and not (target.is_dir() if is_directory else target.is_file()):
        raise UserError(f"{path} exists and is not a {'directory' if is_directory else 'file'}.")
    parent = next(parent for parent in [*target.parents, target] if parent.exists())
    if _is_immovable_directory(target):
        if any(target.iterdir()):
            raise UserError(
                f"{path} is the current directory, one of its parents or a mount point, and is "
                f"not empty. Name a subdirectory, such as {path / 'model'}."
            )
        parent = target
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"Cannot write {path}: {parent} is not a writable directory.")
    if policy is OverwritePolicy.OVERWRITE or _needs_backup(target, policy):
        return
    if names := _find_unrecorded_files(target):
        listing = f" ({format_truncated_list(names)})" if is_directory else ""
        raise UserError(
            f"{path} has content that plml_tf did not write, or that was edited since{listing}. "
            "Move it, or pass --overwrite (overwrite=True in Python) to replace it."
        )


@contextlib.contextmanager
def write_output(
    path: Path, policy: OverwritePolicy = OverwritePolicy.REFUSE, is_directory: bool = False
) -> Iterator[Path]:
    """Yields the path to write, as `files.replacing` does. A pipe or device is written directly."""
    check_output(path, policy, is_directory)
    if not is_directory and _is_stream(path):
        yield path
        return
    target = path.resolve()
    is_immovable = _is_immovable_directory(target)
    with _fill_directory(target) if is_immovable else files.write_atomically(target) as temp_path:
        yield temp_path
        if not is_immovable:  # The user may have edited it in the meantime.
            check_output(path, policy, is_directory)
        if _needs_backup(target, policy):
            _back_up(target)
        checksums = _compute_checksums(temp_path)
        if is_directory:
            files.write_json(_get_record_path(temp_path), [checksums])
        else:
            # The record and the file cannot change in one step, so both versions are listed.
            previous = [] if _find_unrecorded_files(target) else [_compute_checksums(target)]
            files.write_json(_get_record_path(target), [checksums, *previous])


def _is_stream(path: Path) -> bool:
    target = path.resolve()  # The link to a process's standard output may resolve to no path.
    return path.exists() and not (target.is_file() or target.is_dir())


def _is_immovable_directory(target: Path) -> bool:
    """Returns whether `target` is a directory that is mounted, or holds the current one."""
    return target.is_dir() and (target.is_mount() or Path.cwd().is_relative_to(target))


@contextlib.contextmanager
def _fill_directory(target: Path) -> Iterator[Path]:
    """Yields a path whose entries then move into `target`, which cannot itself be renamed."""
    staging_path = target / ".staged"
    with files.write_atomically(staging_path) as temp_path:
        yield temp_path
    for entry in list(staging_path.iterdir()):
        entry.rename(target / entry.name)
    staging_path.rmdir()


def _needs_backup(target: Path, policy: OverwritePolicy) -> bool:
    return (
        policy is OverwritePolicy.BACK_UP_UNRECORDED
        and not _read_record(target)
        and bool(_find_unrecorded_files(target))
    )


def _back_up(target: Path) -> None:
    candidates = (target.with_stem(f"{target.stem}.backup-{n}") for n in itertools.count(1))
    backup_path = next(path for path in candidates if not os.path.lexists(path))
    target.rename(backup_path)
    _log.info("%s has no checksum record, so it is kept as %s.", target, backup_path.name)


def _find_unrecorded_files(target: Path) -> list[str]:
    if target.is_file() and not target.stat().st_size:  # As `mktemp` or a shell's `>` leaves it.
        return []
    recorded = {item for checksums in _read_record(target) for item in checksums.items()}
    return sorted(name for name, _ in _compute_checksums(target).items() - recorded)


def _compute_checksums(target: Path) -> _Checksums:
    paths = [target] if target.is_file() else target.rglob("*")
    return {
        path.relative_to(target).as_posix(): _compute_digest(path)
        for path in paths
        if path.name not in _IGNORED_NAMES and not path.is_dir(follow_symlinks=False)
    }


def _compute_digest(path: Path) -> str:
    if not path.is_file():  # Opening a pipe would block.
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(target: Path) -> list[_Checksums]:
    try:
        return files.read_json(_get_record_path(target))
    except FileNotFoundError, ValueError:
        return []


def _get_record_path(target: Path) -> Path:
    if target.is_dir():
        return target / _RECORD_SUFFIX
    return target.with_name(f".{target.name}{_RECORD_SUFFIX}")
