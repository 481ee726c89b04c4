"""Recognizes the names that users give their training, validation and test splits."""

import re
from typing import NamedTuple

from plml_tf.data.sources.source import ImageSplit

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), ImageSplit.TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), ImageSplit.VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), ImageSplit.TEST),
    **dict.fromkeys(("pred", "prediction"), ImageSplit.TEST),
}
_GENERIC_WORDS = re.compile(r"(data|sets?|images?|imgs?|split)+$")


class SplitName(NamedTuple):
    """`seg_train` is `ImageSplit.TRAIN` with the qualifiers `("seg",)`."""

    split: ImageSplit
    qualifiers: tuple[str, ...]


def parse_split_name(name: str) -> SplitName | None:
    """Returns None unless `name` has the words of exactly one split."""
    words = [_GENERIC_WORDS.sub("", word) for word in re.findall(r"[^\W\d_]+", name.lower())]
    splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
    qualifiers = tuple(word for word in words if word and word not in _SPLIT_BY_WORD)
    return SplitName(splits.pop(), qualifiers) if len(splits) == 1 else None


def parse_split(name: str) -> ImageSplit | None:
    """Returns the split of a name without qualifiers: `test_images`, but not `test_tube`."""
    parsed = parse_split_name(name)
    return parsed.split if parsed and not parsed.qualifiers else None
