"""Tests of near-duplicate grouping."""

import numpy as np
from PIL import Image

from plml_tf.data.datasets import ImageDataset
from plml_tf.data.near_duplicates import compute_layouts, group_near_duplicates, normalize_rows


def test_grouping_detects_a_burst_from_pixels_alone():
    rng, images = np.random.default_rng(0), []
    for _ in range(6):
        scene = np.asarray(
            Image.fromarray(rng.integers(0, 200, (5, 5, 3), np.uint8)).resize((68, 68))
        )
        images += [scene[shift : shift + 64, shift : shift + 64] + 20 * shift for shift in range(3)]
    layouts = compute_layouts(ImageDataset.from_array(np.array(images)))
    groups = group_near_duplicates(np.arange(2).repeat(9), layout=layouts)
    assert groups.tolist() == np.arange(6).repeat(3).tolist()


def test_grouping_links_duplicates_across_the_blocks_of_a_large_class():
    features = normalize_rows(np.random.default_rng(0).normal(size=(600, 64)))
    features[[300, 599]] = features[0]
    features[598] = features[1]
    groups = group_near_duplicates(np.zeros(600, int), [features])
    assert groups[0] == groups[300] == groups[599] != groups[1] == groups[598]
    assert len(set(groups)) == 597
