"""Scans a directory for image files, skipping what operating systems and annotation tools add."""

import dataclasses
import logging
import operator
import os
from collections.abc import Iterator
from pathlib import Path

from plml_tf.data.decoding import is_image_file

IMAGE_DIRECTORY_NAMES = {"images", "img", "imgs", "jpegimages"}
ANNOTATION_WORDS = {
    *("annotation", "annotations", "ground_truth", "gt", "labels", "mask", "masks", "trimaps"),
    *("segmentation", "segmentations", "segmentationclass", "segmentationobject"),
}
# Thumbnails, snapshots and deleted files. Names that start with a dot are skipped too.
_SYSTEM_DIRECTORY_NAMES = {
    *("__macosx", "@eadir", "@__thumb", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
    *("$recycle.bin", "system volume information", "lost+found"),
}
# Hugging Face's image directories and Roboflow's exports have these beside the images.
_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class DirectoryTree:
    """A directory's image paths, and those of its subdirectories that lead to any, sorted."""

    path: Path
    image_paths: list[str]
    subdirectories: dict[str, DirectoryTree]
    metadata_path: Path | None = None

    def iterate_images(self) -> Iterator[str]:
        """Yields the path of every image at any depth."""
        yield from self.image_paths
        for subdirectory in self.subdirectories.values():
            yield from subdirectory.iterate_images()


def scan_directory(
    path: Path, excluded: frozenset[Path] = frozenset(), max_depth: int | None = None
) -> DirectoryTree:
    """Follows symbolic links, but not into a loop or into the resolved paths in `excluded`."""
    real_path = path.resolve()
    if real_path in excluded:
        return DirectoryTree(path, [], {})
    entries = [
        entry
        for entry in sorted(os.scandir(path), key=operator.attrgetter("name"))
        if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_DIRECTORY_NAMES
    ]
    file_entries, subdirectories = {}, {}
    for entry in entries:
        # Unlike `DirEntry.is_dir`, `os.path.isdir` does not raise on a link that points to itself.
        if not (os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()):
            file_entries[entry.name] = entry
        elif max_depth is None or (max_depth and os.access(entry, os.R_OK | os.X_OK)):
            depth = None if max_depth is None else max_depth - 1
            tree = scan_directory(path / entry.name, excluded | {real_path}, depth)
            if tree.image_paths or tree.subdirectories:
                subdirectories[entry.name] = tree
    if any(name.lower() in IMAGE_DIRECTORY_NAMES for name in subdirectories):
        for name in [name for name in subdirectories if name.lower() in ANNOTATION_WORDS]:
            _log.warning("Skipped %s, which holds annotations.", subdirectories.pop(name).path)
    return DirectoryTree(
        path,
        [entry.path.removeprefix("./") for entry in file_entries.values() if is_image_file(entry)],
        subdirectories,
        next((path / name for name in _METADATA_NAMES if name in file_entries), None),
    )
