"""Synthetic features whose classes are known."""

import numpy as np


def create_clusters(num_classes, class_size, seed=0, width=24, separation=0.6):
    """Returns `[num_classes, class_size, width]`. All classes share a few noisy directions."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(num_classes, class_size, width)) * np.geomspace(2.5, 0.25, width)
    return np.float32(2 + separation * rng.normal(size=(num_classes, 1, width)) + noise)
