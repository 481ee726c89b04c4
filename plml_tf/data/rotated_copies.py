"""Finds mirrored and rotated copies of an image, which augmented dataset exports contain.

In polar coordinates a rotation is a cyclic shift and a reflection is a reversal. The magnitudes of
the angular Fourier coefficients are invariant to both, and select candidate pairs. The coefficients
themselves then give each pair's correlation at every angle.
"""

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from plml_tf.data.datasets import ImageDataset
from plml_tf.data.near_duplicates import generate_neighbor_blocks, normalize_rows

_THUMBNAIL_SIZE, _RADIUS = 48, 20
_NUM_RINGS, _NUM_ANGLES, _NUM_FREQUENCIES = 10, 64, 12
_NUM_ROTATIONS = 128
# Rotating within an enlarged canvas shrinks an image, and cropping the blank corners enlarges it.
_ZOOMS = 0.95 ** np.arange(11)
_NUM_CANDIDATES = 24
_MAX_DISTANCE_RATIO = 0.15
_MIN_THRESHOLD = 0.005


def find_rotated_copies(images: ImageDataset, aspect_ratios: np.ndarray) -> np.ndarray:
    """Returns the indices `[2, pairs]` of images that match after a rotation or reflection.

    A match must be far closer than the image's other candidates, because distinct images of a
    simple object on a plain background are also close after alignment.

    Args:
        aspect_ratios: Width over height `[n]`, before the images were stretched to squares.
    """
    spectra = np.array(
        [
            _compute_polar_spectrum(images.pixels[index], aspect_ratio)
            for index, aspect_ratio in zip(images.store_indices, aspect_ratios, strict=True)
        ]
    )
    # One row per image and zoom. Full-size rows are compared with all rows of other images.
    spectra = spectra.reshape(-1, _NUM_RINGS, _NUM_FREQUENCIES)
    invariants = normalize_rows(np.abs(spectra).reshape(len(spectra), -1))
    pairs = [np.zeros((2, 0), int)]
    for block in generate_neighbor_blocks(invariants, np.arange(len(spectra))):
        queries = block[block % len(_ZOOMS) == 0]
        similarities = invariants[queries] @ invariants[block].T
        similarities[queries[:, None] // len(_ZOOMS) == block // len(_ZOOMS)] = -np.inf
        num_candidates = min(_NUM_CANDIDATES, len(block) - len(_ZOOMS))
        candidates = block[np.argsort(-similarities)[:, :num_candidates]]
        distances = _compute_aligned_distances(spectra[queries], spectra[candidates])
        reference = np.quantile(distances, 0.75, axis=1, keepdims=True)
        thresholds = np.maximum(_MAX_DISTANCE_RATIO * reference, _MIN_THRESHOLD)
        rows, columns = np.nonzero(distances <= thresholds)
        pairs.append(np.stack([queries[rows], candidates[rows, columns]]) // len(_ZOOMS))
    return np.hstack(pairs)


def _compute_polar_spectrum(pixels: np.ndarray, aspect_ratio: float) -> np.ndarray:
    """Returns complex `[zooms, rings, frequencies]`, of unit norm at each zoom."""
    size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    gray = Image.fromarray(pixels).convert("F").resize(size, Image.Resampling.BILINEAR)
    # Distinct photos often share their lighting and vignetting, which this filter removes.
    bandpass = ndimage.gaussian_filter(gray, 1.0) - ndimage.gaussian_filter(gray, 3.0)
    rings = np.arange(1, _NUM_RINGS + 1) / _NUM_RINGS * _RADIUS
    radii = np.outer(_ZOOMS, rings)[..., None]
    angles = np.linspace(0, 2 * np.pi, _NUM_ANGLES, endpoint=False)
    offsets = [np.sin(angles) * min(aspect_ratio, 1), np.cos(angles) / max(aspect_ratio, 1)]
    coordinates = [(_THUMBNAIL_SIZE - 1) / 2 + radii * offset for offset in offsets]
    spectrum = fft.rfft(ndimage.map_coordinates(bandpass, coordinates, order=1))
    spectrum = spectrum[..., :_NUM_FREQUENCIES]
    spectrum[..., 0] = 0  # All round, centered objects share the rotationally symmetric part.
    return spectrum / np.maximum(np.linalg.norm(spectrum, axis=(1, 2), keepdims=True), 1e-3)


def _compute_aligned_distances(spectra: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Returns `[n, k]`: 1 minus the highest correlation over all rotations and reflections.

    Args:
        spectra: `[n, rings, frequencies]`.
        candidates: `[n, k, rings, frequencies]`.
    """
    products = np.einsum("mnrf,nkrf->nkmf", np.stack([spectra, spectra.conj()]), candidates)
    return 1 - fft.irfft(products, _NUM_ROTATIONS, norm="forward").max(axis=(2, 3)) / 2
