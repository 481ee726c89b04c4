"""Constants that several packages share.

Some names are data: changing one changes results, or makes saved runs unreadable.

The seed purposes are declared here. The other such names are declared by the class that they
belong to: head names, weight names, the fields of checkpoints and export metadata, and the keys of
config.json. tests/test_constants.py pins all of them.
"""

import enum

# The maximum size of an episode. A dense graph of this many images takes 400 MB per matrix.
MAX_GRAPH_IMAGES = 10_000


class RandomPurpose(enum.StrEnum):
    """The independent random streams. Each value is hashed into a seed by `utils.randomness`."""

    # Splits.
    CLASSES = "classes"
    FOLDS = "folds"
    UNLABELED_ORDER = "unlabeled order"
    # Training.
    LABELED_BATCH = "labeled"
    UNLABELED_BATCH = "unlabeled"
    ADMITTED = "admitted"
    EPISODE = "episode"
    EPISODE_UNLABELED = "unlabeled of episode"
    DROPOUT = "dropout"
    READOUT = "readout"
    # Evaluation and data.
    SCORED_EPISODE = "scored episode"
    NEIGHBOR_BLOCKS = "neighbor blocks"
    GLYPHS = "glyphs"


def format_class_purpose(class_name: str) -> str:
    """Returns the purpose of the permutation that selects a class's labeled images."""
    return f"images of {class_name!a}"


def format_step_purposes(stage: str) -> tuple[str, str]:
    """Returns the purposes of a training step's augmentation seed and of its loss's seed."""
    return f"{stage} views", f"{stage} loss"


# The bias of a fitted classifier for a class without a labeled image, which it never predicts.
ABSENT_CLASS_LOGIT = -1e4
