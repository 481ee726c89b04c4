"""Randomness as a pure function of (seed, purpose, indices), so resuming needs no state."""

import contextlib
import zlib
from collections.abc import Iterator

import numpy as np

# Constructing a generator takes ten times as long as seeding one.
_RNG_POOL: list[np.random.RandomState] = []


def create_rng(seed: int, purpose: str, *indices: int) -> np.random.RandomState:
    """Returns the generator for `purpose` at the step, epoch or episode given by `indices`.

    NumPy guarantees that `RandomState`, unlike `Generator`, yields the same numbers in every
    release, so splits and test episodes do not change with an upgrade.
    """
    return np.random.RandomState(_build_seed(seed, purpose, *indices))


def iterate_rngs(
    seed: int, purpose: str, count: int, *prefix: int
) -> Iterator[np.random.RandomState]:
    """Yields the equivalent of `create_rng(seed, purpose, *prefix, i)` for each i below `count`.

    Every item is the same reseeded object, which is invalid once the iteration has ended.
    """
    with _acquire_rng() as rng:
        for index in range(count):
            rng.seed(_build_seed(seed, purpose, *prefix, index))
            yield rng


def derive_seed(seed: int, purpose: str, *indices: int) -> np.ndarray:
    """Returns an int32 seed `[2]` for TensorFlow's stateless random operations."""
    with _acquire_rng() as rng:
        rng.seed(_build_seed(seed, purpose, *indices))
        return rng.randint(2**31 - 1, size=2).astype(np.int32)


@contextlib.contextmanager
def _acquire_rng() -> Iterator[np.random.RandomState]:
    try:
        rng = _RNG_POOL.pop()  # Atomic, so that no two threads get the same one.
    except IndexError:
        rng = np.random.RandomState()
    yield rng
    _RNG_POOL.append(rng)


def _build_seed(seed: int, purpose: str, *indices: int) -> list[int]:
    return [seed, zlib.crc32(purpose.encode()), *indices]
