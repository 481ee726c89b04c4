"""Compares two computations of one update with a tight tolerance."""

import numpy as np

# Measured errors are below 4e-5, and most below 1e-5.
TOLERANCE = 1e-4


def randomize_pixels(method, seed):
    """Flat colors are trivially separable, which would leave some losses without a gradient."""
    pixels = method.data.labeled.pixels
    pixels[:] = np.random.default_rng(seed).integers(256, size=pixels.shape)


def compute_max_error(actual, expected):
    """Returns the largest relative error among named arrays, beyond float32's own rounding."""
    assert actual.keys() == expected.keys()
    errors = [
        (np.linalg.norm(actual[name] - array) - 1e-6) / max(np.linalg.norm(array), 1e-12)
        for name, array in expected.items()
    ]
    return np.max(errors)


def assert_agreement(compute_actual, compute_expected):
    """Compares two functions from a seed to named arrays.

    On about one input in ten, rounding flips a ReLU or a pooling window, which moves a gradient by
    up to 1%. That input is then replaced. A wrong formula fails on all three.
    """
    errors = []
    for seed in range(3):
        errors.append(compute_max_error(compute_actual(seed), compute_expected(seed)))
        if errors[-1] <= TOLERANCE:
            return
    raise AssertionError(f"The relative errors {errors} all exceed {TOLERANCE}.")
