"""Selects the evaluation classes of `eval.path` or `eval.benchmark`."""

import logging

from plml_tf.data.benchmarks import get_class_words
from plml_tf.data.class_splits import merge_split_classes, split_classes
from plml_tf.data.datasets import LabeledDataset
from plml_tf.data.splits import Split
from plml_tf.data.store import Store
from plml_tf.errors import format_truncated_list

_log = logging.getLogger(__name__)


def select_unseen_classes(
    eval_store: Store, benchmark: str, training_store: Store, split: Split
) -> LabeledDataset:
    """Returns the novel classes of `benchmark` in `eval_store`, or all classes if it is "".

    Classes and images that `split` trains or validates on are excluded, because benchmarks
    overlap: FC100's novel classes are mostly CIFAR-FS's base and validation classes.
    """
    if benchmark:
        classes = split_classes(eval_store, benchmark, 0).novel
    else:
        classes = merge_split_classes(eval_store)
    labeled_sets = [split.training.labeled, split.validation]
    seen_names = {get_class_words(name) for images in labeled_sets for name in images.class_names}
    # A numeric class name does not identify a class across datasets.
    seen_names = {name for name in seen_names if not name.isdigit()}
    if shared_names := [name for name in classes if get_class_words(name) in seen_names]:
        message = "Excluded %d classes that the run has trained or validated on: %s."
        _log.warning(message, len(shared_names), format_truncated_list(shared_names))
    seen_hashes = {
        training_store.content_hashes[index]
        for images in (*labeled_sets, split.training.unlabeled)
        for index in images.store_indices
    }
    unseen = {
        name: indices[[eval_store.content_hashes[index] not in seen_hashes for index in indices]]
        for name, indices in classes.items()
        if name not in shared_names
    }
    if num_copies := sum(len(classes[name]) - len(indices) for name, indices in unseen.items()):
        _log.warning("Excluded %d images that the run has trained or validated on.", num_copies)
    nonempty = {name: indices for name, indices in unseen.items() if len(indices)}
    return LabeledDataset.from_class_indices(eval_store.images, nonempty)
