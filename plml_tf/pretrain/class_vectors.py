"""Text embeddings of class names, and groups of semantically similar classes."""

import functools
import gzip
import re
from pathlib import Path

import numpy as np
from scipy.sparse import csgraph

from plml_tf.data.benchmarks import get_class_words
from plml_tf.data.sources.source import compute_file_fingerprint
from plml_tf.errors import UserError, format_truncated_list
from plml_tf.models.hub import import_keras_hub, resolve_preset

_SETTING = "pretrain.class_vectors"
_MIN_GROUPS = 6


def load_class_vectors(class_names: list[str], source: str) -> np.ndarray:
    """Returns unit vectors `[num_classes, width]` from a word-vector file or a text embedder."""
    path, phrases = Path(source).expanduser(), tuple(map(get_class_words, class_names))
    if path.is_file():
        vectors_by_phrase = _read_word_vectors(path, compute_file_fingerprint(path), phrases)
    elif path.is_dir() or "://" in source:
        vectors_by_phrase = _embed_phrases(str(path) if path.is_dir() else source, phrases)
    else:
        raise UserError(f"{_SETTING}={source} is neither a file nor a preset such as hf://NAME.")
    missing_names = [
        name
        for name, phrase in zip(class_names, phrases, strict=True)
        if not np.any(vectors_by_phrase.get(phrase, 0))
    ]
    if missing_names:
        raise UserError(
            f"{_SETTING}={source} has no vector for {len(missing_names)} classes: "
            f"{format_truncated_list(missing_names)}. Rename them with words in its vocabulary, or "
            f"set {_SETTING} to a file that has these names."
        )
    vectors = np.stack([vectors_by_phrase[phrase] for phrase in phrases]).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_label_groups(vectors: np.ndarray, max_distance: float) -> np.ndarray:
    """Returns group indices `[num_classes]`: connected components within a cosine `max_distance`.

    A `max_distance` of 0 selects SemCo's default, which grows with the vectors' width. With fewer
    than `_MIN_GROUPS` components, each class is its own group.
    """
    num_classes, width = vectors.shape
    if not max_distance:
        max_distance = 0.15 if width < 100 else 0.2 if width < 256 else 0.28
    num_groups, groups = csgraph.connected_components(1 - vectors @ vectors.T <= max_distance)
    return groups if num_groups >= _MIN_GROUPS else np.arange(num_classes)


# `SemCo.check` and the stage both load the vectors. A changed file has a new `file_fingerprint`.
@functools.cache
def _read_word_vectors(
    path: Path, file_fingerprint: str, phrases: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """Parses Numberbatch's text format: a term (oak_tree or /c/en/oak_tree), then its vector."""
    required_phrases, vectors = set(phrases), {}
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as lines:
            for line in lines:
                term, *values = line.split(maxsplit=1) or [""]
                phrase = term.removeprefix("/c/en/").replace("_", " ").lower()
                if phrase in required_phrases and phrase not in vectors:
                    vectors[phrase] = np.array("".join(values).split(), float)
    except (ValueError, OSError, EOFError) as error:
        raise UserError(f"{_SETTING}={path} is not a text file of word vectors: {error}") from error
    widths = {len(vector) for vector in vectors.values()}
    if len(widths) > 1 or not np.isfinite(list(vectors.values())).all():
        raise UserError(f"{_SETTING}={path} has vectors that differ in length or are not finite.")
    return vectors


@functools.cache
def _embed_phrases(preset: str, phrases: tuple[str, ...]) -> dict[str, np.ndarray]:
    """Embeds the meaningful `phrases` with a KerasHub text embedder, and centers the vectors."""
    keras_hub = import_keras_hub(f"{_SETTING} is {preset}.", "Or set it to a word-vector file.")
    try:
        encoder = keras_hub.models.TextEmbedder.from_preset(resolve_preset(preset))
    except Exception as error:  # Hubs, converters and file readers raise unrelated exception types.
        raise UserError(f"{_SETTING}={preset} cannot be loaded: {error}") from error
    tokenizer = encoder.preprocessor.tokenizer
    oov_id = tokenizer.token_to_id(tokenizer.oov_token) if hasattr(tokenizer, "oov_token") else -1
    # An encoder embeds any text, but names such as 17, class07 and n0123 have no meaning.
    valid_phrases = [
        phrase
        for phrase in phrases
        if re.search(r"\b[^\W\d]+\b", phrase) and oov_id not in np.asarray(tokenizer(phrase))
    ]
    if not valid_phrases:
        return {}
    encoder.preprocessor.sequence_length = 32
    vectors = np.asarray(encoder(encoder.preprocessor(valid_phrases)))
    # Unlike word vectors, sentence embeddings have a common mean direction. An uncertain semantic
    # head predicts that direction, and would appear confident of the class nearest to it.
    center = vectors.mean(0) if len(set(valid_phrases)) > 1 else 0
    return dict(zip(valid_phrases, vectors - center, strict=True))
