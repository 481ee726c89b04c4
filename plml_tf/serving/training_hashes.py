"""The content hashes of the images that a model was trained on, stored in its export."""

import dataclasses
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from plml_tf.data.array_cache import split_hashes
from plml_tf.data.store import Store
from plml_tf.errors import UserError
from plml_tf.utils import files

_RELATIVE_PATH = Path("assets.extra", "training_hashes.npz")


@dataclasses.dataclass(frozen=True)
class TrainingHashes:
    """Identifies training images by their decoded pixels, which a hash does not reveal.

    Attributes:
        labeled, unlabeled: The hashes of the images that were used with and without a label.
        is_complete: False if the export was written without hashes, so that only a later support
            set is known.
    """

    labeled: frozenset[bytes] = frozenset()
    unlabeled: frozenset[bytes] = frozenset()
    is_complete: bool = False

    @classmethod
    def from_store(
        cls, store: Store, labeled_indices: Iterable[int], unlabeled_indices: Iterable[int]
    ) -> TrainingHashes:
        return cls(
            frozenset(store.content_hashes[index] for index in labeled_indices),
            frozenset(store.content_hashes[index] for index in unlabeled_indices),
            is_complete=True,
        )

    @classmethod
    def read(cls, export_directory: Path) -> TrainingHashes:
        """Returns the hashes in an export. Formats 1 to 3 have none."""
        path = export_directory / _RELATIVE_PATH
        if not path.exists():
            return cls()
        try:
            arrays = files.read_arrays(path)
            return cls(
                frozenset(split_hashes(arrays["labeled"].tobytes())),
                frozenset(split_hashes(arrays["unlabeled"].tobytes())),
                bool(arrays["is_complete"]),
            )
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path} is damaged: {error}") from error

    def write(self, export_directory: Path) -> None:
        arrays = {
            "labeled": _pack_hashes(self.labeled),
            "unlabeled": _pack_hashes(self.unlabeled),
            "is_complete": self.is_complete,
        }
        files.write_arrays(export_directory / _RELATIVE_PATH, arrays)

    def union(self, labeled: Iterable[bytes], unlabeled: Iterable[bytes]) -> TrainingHashes:
        """Returns these hashes with those of a support set and its unlabeled images."""
        return dataclasses.replace(
            self, labeled=self.labeled.union(labeled), unlabeled=self.unlabeled.union(unlabeled)
        )


def _pack_hashes(hashes: frozenset[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(sorted(hashes)), np.uint8)
