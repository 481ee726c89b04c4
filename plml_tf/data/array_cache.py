"""An on-disk cache of arrays, keyed by content hash and shared by all runs."""

import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from plml_tf.utils import locks

HASH_BYTES = 16


def compute_hash(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:HASH_BYTES]


def split_hashes(concatenated: bytes) -> list[bytes]:
    """Splits `concatenated` into hashes, and ignores an incomplete one at the end."""
    return np.frombuffer(concatenated, f"V{HASH_BYTES}", len(concatenated) // HASH_BYTES).tolist()


class IndexedArray:
    """A lazy `array[indices]`, which copies only the elements that are read."""

    def __init__(self, array: np.ndarray, indices: np.ndarray) -> None:
        self._array, self._indices = array, indices
        self.shape = (len(indices), *array.shape[1:])
        self.dtype = array.dtype

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self._array[self._indices[index]])


class ArrayCache:
    """An append-only store of equally shaped arrays, so an array's index never changes.

    A key is written after its array is synced to disk. A writer may therefore be killed at any
    moment: the next one overwrites the data that has no key.
    """

    def __init__(self, directory: Path, shape: tuple[int, ...], dtype: type) -> None:
        # The cache holds copies of users' images.
        directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
        self.directory = directory
        self._shape, self._dtype = shape, np.dtype(dtype)
        self._keys_path, self._values_path = directory / "keys.bin", directory / "values.bin"
        self._keys_path.touch()
        self._index_by_key: dict[bytes, int] = {}
        self._count = 0

    def find_indices(self, keys: Sequence[bytes]) -> np.ndarray:
        """Returns the index `[len(keys)]` of each key's array, or -1 if it is not cached."""
        self._read_new_keys()
        return np.array([self._index_by_key.get(key, -1) for key in keys], np.int64)

    def add(self, keys: Sequence[bytes], arrays: np.ndarray) -> None:
        """Appends `arrays` under `keys`, skipping the keys that another writer has added."""
        if not keys:
            return
        with locks.acquire_lock(self.directory / "lock"):
            new_indices = np.flatnonzero(self.find_indices(keys) < 0).tolist()
            row_bytes = math.prod(self._shape) * self._dtype.itemsize
            values = np.ascontiguousarray(arrays, self._dtype).reshape(len(keys), -1)
            if len(new_indices) < len(keys):  # Indexing copies the whole array.
                values = values[new_indices]
            _write_at_offset(self._values_path, self._count * row_bytes, values.data)
            new_keys = b"".join(keys[index] for index in new_indices)
            _write_at_offset(self._keys_path, self._count * HASH_BYTES, new_keys)

    def select(self, indices: np.ndarray) -> IndexedArray:
        """Returns the arrays at `indices`, memory-mapped. Reading index -1 raises `IndexError`."""
        shape = (int(indices.max(initial=-1)) + 1, *self._shape)
        indices = np.where(indices < 0, shape[0], indices)
        if not shape[0]:
            return IndexedArray(np.zeros(shape, self._dtype), indices)
        return IndexedArray(np.memmap(self._values_path, self._dtype, "r", shape=shape), indices)

    def _read_new_keys(self) -> None:
        with self._keys_path.open("rb") as file:
            file.seek(self._count * HASH_BYTES)
            new_keys = file.read()
        for key in split_hashes(new_keys):
            self._index_by_key.setdefault(key, self._count)
            self._count += 1


def _write_at_offset(path: Path, offset: int, content: bytes | memoryview) -> None:
    with path.open("ab") as file:
        file.truncate(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
