"""Finds the classes and splits in a tree of directories."""

import collections
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from plml_tf.data.sources.directory_tree import (
    ANNOTATION_WORDS,
    IMAGE_DIRECTORY_NAMES,
    DirectoryTree,
    scan_directory,
)
from plml_tf.data.sources.labels import LABELING_HINT, LabeledFile
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import ImageSplit
from plml_tf.data.sources.split_names import SplitName, parse_split, parse_split_name
from plml_tf.data.sources.tables import declares_labels, read_label_table
from plml_tf.errors import UserError, format_truncated_list

_log = logging.getLogger(__name__)


class _ImageGroup(NamedTuple):
    """The images of one directory, or all images below one whose `table` labels them.

    `class_path` is the directory's path without the names of splits and wrapper directories.
    """

    tree: DirectoryTree
    class_path: tuple[str, ...]
    split: ImageSplit | None
    table: Path | None = None


def read_class_directories(
    root: Path, setting: str, options: ReaderOptions, excluded: frozenset[Path] = frozenset()
) -> list[LabeledFile]:
    """Lists the images under `root` with their labels and splits.

    Args:
        setting: The name of `root` in messages.
        excluded: Resolved paths of directories to skip.
    """
    tree = scan_directory(root, excluded)
    while (child := _get_only_child(tree)) and _has_classes(child) and not tree.metadata_path:
        tree = child
    groups = list(_find_image_groups(tree, (), None))
    if not groups:
        raise UserError(f"{setting} {root} holds no images. It needs a directory for each class.")
    _require_class_directories(groups, setting)
    if options.layout == "auto":
        _require_unambiguous_layout([group for group in groups if group.class_path], options)

    labeled_files = []
    prefix = os.path.join(root, "")
    for group in groups:
        if group.table:
            labeled_files += _read_metadata(group, group.table)
            continue
        label = "/".join(group.class_path[: 1 if options.layout == "top_level" else None])
        split, origin = group.split or ImageSplit.TRAIN, str(group.tree.path)
        labeled_files += [
            LabeledFile(path.removeprefix(prefix), path, label, split, origin, True)
            for path in group.tree.image_paths
        ]
    return labeled_files


def _get_only_child(tree: DirectoryTree) -> DirectoryTree | None:
    children = list(tree.subdirectories.values())
    return children[0] if len(children) == 1 and not tree.image_paths else None


def _has_classes(tree: DirectoryTree) -> bool:
    return bool(tree.subdirectories or tree.metadata_path)


def _find_image_groups(
    tree: DirectoryTree, class_path: tuple[str, ...], split: ImageSplit | None
) -> Iterator[_ImageGroup]:
    table, child = tree.metadata_path, _get_only_child(tree)
    # Beside or inside class directories, such a table may hold captions or measurements.
    if table and not class_path and (declares_labels(table) or _is_flat(tree)):
        yield _ImageGroup(tree, class_path, split, table)
    elif split is None and (splits := _find_splits(tree, is_inside_class=bool(class_path))):
        skipped = [
            str(subtree.path) for name, subtree in tree.subdirectories.items() if name not in splits
        ]
        if skipped := skipped + tree.image_paths:
            _log.warning(
                "Skipped what is in none of %s: %s.",
                ", ".join(splits),
                format_truncated_list(skipped),
            )
        for name, child_split in splits.items():
            yield from _find_image_groups(tree.subdirectories[name], class_path, child_split)
    elif child and _is_wrapper(tree, child):
        yield from _find_image_groups(child, class_path, split)
    else:
        if tree.image_paths:
            yield _ImageGroup(tree, class_path, split)
        for name, subdirectory in tree.subdirectories.items():
            yield from _find_image_groups(subdirectory, (*class_path, name), split)


def _is_flat(tree: DirectoryTree) -> bool:
    return all(name.lower() in IMAGE_DIRECTORY_NAMES for name in tree.subdirectories)


def _is_wrapper(tree: DirectoryTree, only_child: DirectoryTree) -> bool:
    """Returns whether the child adds no meaning, as in `cat/images` and `seg_test/seg_test`."""
    name = only_child.path.name
    return name.lower() in IMAGE_DIRECTORY_NAMES or name == tree.path.name


def _find_splits(tree: DirectoryTree, is_inside_class: bool) -> dict[str, ImageSplit]:
    """Returns the subdirectories that are splits. A name is not enough: `train` may be a class."""
    candidates: dict[str, SplitName] = {
        name: parsed
        for name in tree.subdirectories
        if (parsed := parse_split_name(name)) and ANNOTATION_WORDS.isdisjoint(parsed.qualifiers)
    }

    def are_sibling_splits(first: str, second: str) -> bool:
        trees = tree.subdirectories[first], tree.subdirectories[second]
        if candidates[first].split == candidates[second].split:
            return False
        if trees[0].subdirectories.keys() & trees[1].subdirectories.keys():
            return True
        has_classes = is_inside_class or any(map(_has_classes, trees))
        return has_classes and candidates[first].qualifiers == candidates[second].qualifiers

    return {
        name: parsed.split
        for name, parsed in candidates.items()
        if any(are_sibling_splits(name, other) for other in candidates)
    }


def _require_class_directories(groups: Sequence[_ImageGroup], setting: str) -> None:
    for group in groups:
        if not (group.class_path or group.table) and group.split in (None, ImageSplit.TRAIN):
            names = [os.path.basename(path) for path in group.tree.image_paths]
            raise UserError(
                f"{setting}: {group.tree.path} holds images outside any class directory "
                f"({format_truncated_list(names)}). Put each class in its own directory, or "
                "give the path of a "
                f"label table. {LABELING_HINT}"
            )


def _require_unambiguous_layout(groups: Sequence[_ImageGroup], options: ReaderOptions) -> None:
    class_paths = {group.class_path for group in groups}
    # `test/cat` repeats a class if there is also `cat` or `photos/cat`.
    tail_counts = collections.Counter(
        [*class_paths, *(path[1:] for path in class_paths if path[1:])]
    )
    has_splits = any(group.split is not None for group in groups)
    for tree, class_path, split, _ in groups:
        if any(class_path[:length] in class_paths for length in range(1, len(class_path))):
            problem = "is inside another class directory"
        elif any(name.lower() in IMAGE_DIRECTORY_NAMES for name in class_path):
            problem = "is named like a directory of all images, and has sibling directories"
        elif has_splits and split is None:
            problem = "is in no split, whereas other directories are"
        elif (
            split is None
            and parse_split(class_path[0]) is not None
            and tail_counts[class_path[1:]] > 1
        ):
            problem = "is in a split directory, whereas other images of its class are not"
        else:
            continue
        setting = f"{options.prefix}layout"
        raise UserError(
            f"The classes are ambiguous: {tree.path} {problem}. Move it, or give the directory "
            f"that holds only classes. Or set {setting}=top_level to give each top-level directory "
            f"all images below it, or {setting}=nested to make every directory of images a class."
        )


def _read_metadata(group: _ImageGroup, table: Path) -> list[LabeledFile]:
    labeled_files = read_label_table(table)
    listed = {file.path for file in labeled_files}
    image_paths = group.tree.iterate_images()
    if unlisted := [path for path in image_paths if os.path.abspath(path) not in listed]:
        message = "Skipped %d images that %s does not list: %s."
        _log.warning(message, len(unlisted), table, format_truncated_list(unlisted))
    if group.split is None:
        return labeled_files
    return [file._replace(split=group.split) for file in labeled_files]
