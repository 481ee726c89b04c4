import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from plml_tf.data import color
from plml_tf.data.augmentation import Augmenter, apply_cutout, rand_augment
from plml_tf.data.random_draws import draw_fractions, draw_integers
from tests.support import generate_color_images

SIZE = 32
IMAGES = generate_color_images(8, 1, SIZE)[:, 0]
KEY = tf.constant([3, 4])


def create_enhancer(enhancer_class):
    return lambda image, magnitude: enhancer_class(image).enhance(0.05 + 0.9 * magnitude)


def create_affine_warp(matrix):
    def warp(image, magnitude):
        linear, shift = np.hsplit(np.array(matrix(0.3 * (2 * magnitude - 1)), float), [2])
        offset = (np.eye(2) - linear) @ np.full((2, 1), SIZE / 2) + SIZE * shift
        return image.transform(image.size, Image.AFFINE, np.hstack([linear, offset]).ravel())

    return warp


PILLOW_OPERATIONS = [
    lambda image, _: ImageOps.autocontrast(image),
    lambda image, _: ImageOps.equalize(image),
    create_enhancer(ImageEnhance.Brightness),
    create_enhancer(ImageEnhance.Color),
    create_enhancer(ImageEnhance.Contrast),
    create_enhancer(ImageEnhance.Sharpness),
    lambda image, magnitude: ImageOps.posterize(image, 4 + int(4 * magnitude)),
    lambda image, magnitude: ImageOps.solarize(image, 256 * magnitude),
    lambda image, magnitude: image.rotate(30 * (2 * magnitude - 1)),
    create_affine_warp(lambda amount: [[1, amount, 0], [0, 1, 0]]),
    create_affine_warp(lambda amount: [[1, 0, 0], [amount, 1, 0]]),
    create_affine_warp(lambda amount: [[1, 0, amount], [0, 1, 0]]),
    create_affine_warp(lambda amount: [[1, 0, 0], [0, 1, amount]]),
    lambda image, _: image,
]


def augment_with_pillow(image, choices, magnitudes):
    image = Image.fromarray(image)
    for choice, magnitude in zip(choices, magnitudes, strict=True):
        image = PILLOW_OPERATIONS[choice](image, float(magnitude))
    return np.asarray(image, int)


def assert_matches_pillow(images, choices, magnitudes, levels):
    actual = rand_augment(tf.constant(images), tf.constant(choices, tf.int32), magnitudes).numpy()
    expected = np.stack(
        [augment_with_pillow(*row) for row in zip(images, choices, magnitudes, strict=True)]
    )
    # Nearest-neighbor sampling may round a coordinate either way.
    assert (np.abs(actual - expected) > levels).mean() < 0.005


@pytest.mark.parametrize("operation", range(14))
def test_rand_augment_matches_pillow_for_each_operation(operation):
    magnitudes = np.random.default_rng(operation).random((len(IMAGES), 1), np.float32)
    assert_matches_pillow(IMAGES, np.full(magnitudes.shape, operation), magnitudes, levels=1)


@given(st.integers(0, 1000))
def test_rand_augment_applies_each_images_operations_in_order(seed):
    rng = np.random.default_rng(seed)
    first, blend, warp = rng.choice([0, 1, 6, 7], 8), *rng.integers([2, 8], [6, 14], (8, 2)).T
    choices = np.stack([first, blend, warp], axis=1)
    assert_matches_pillow(IMAGES, choices, rng.random((8, 3), np.float32), levels=2)


@pytest.mark.parametrize("operation", [color.apply_autocontrast, color.equalize_histogram])
def test_color_operation_keeps_a_constant_image(operation):
    blank = tf.fill([1, SIZE, SIZE, 3], 77.0)
    np.testing.assert_array_equal(operation(blank, tf.zeros([1, 1, 1, 1])), blank)


@pytest.mark.parametrize("flip", [False, True])
def test_weak_view_crops_the_reflect_padded_image(flip):
    padded = np.pad(IMAGES[0], [(4, 4), (4, 4), (0, 0)], "reflect")
    crops = {
        padded[top : top + SIZE, left : left + SIZE][:, ::step].tobytes(): (top, left, step)
        for top in range(9)
        for left in range(9)
        for step in (1, -1)
    }
    views = Augmenter(flip).weak(tf.constant(IMAGES[:1].repeat(200, axis=0)), KEY).numpy()
    tops, lefts, steps = map(set, zip(*(crops[view.tobytes()] for view in views), strict=True))
    assert tops == lefts == set(range(9))
    assert steps == ({1, -1} if flip else {1})


def test_apply_cutout_fills_one_rectangle_of_up_to_half_the_side():
    is_covered = (
        apply_cutout(
            tf.zeros([200, SIZE, SIZE, 3], tf.uint8), draw_fractions(KEY, [200, 3])
        ).numpy()[..., 0]
        == 125
    )
    heights, widths = is_covered.any(2).sum(1), is_covered.any(1).sum(1)
    np.testing.assert_array_equal(is_covered.sum((1, 2)), heights * widths)
    assert max(*heights, *widths) == SIZE // 2


def test_strong_view_depends_only_on_the_key():
    strong = tf.function(lambda key: Augmenter().strong(tf.constant(IMAGES), key))
    np.testing.assert_array_equal(strong(KEY), strong(KEY))
    assert not np.array_equal(strong(KEY), strong(KEY + 1))


def test_strong_view_is_equal_under_xla():
    images = tf.constant(IMAGES.repeat(8, axis=0))
    augmenter = Augmenter(operations=2)
    compiled = tf.function(augmenter.strong, jit_compile=True, autograph=False)(images, KEY)
    # A value or a coordinate that falls on a half may round either way.
    assert np.mean(compiled != augmenter.strong(images, KEY)) < 1e-3


@given(st.integers(0, 2**31 - 1), st.integers(1, 5), st.integers(1, 3))
def test_random_draws_match_the_default_cpu_algorithm(seed, num_rows, images_per_row):
    """Checkpoints of earlier releases resume with the views that they would have had."""
    key, shape = tf.constant([seed, 1]), [num_rows * images_per_row, 2]
    expected = tf.random.stateless_uniform(shape, key)
    np.testing.assert_array_equal(draw_fractions(key, shape, images_per_row), expected)
    expected = tf.random.stateless_uniform(shape, key, -4, 5, tf.int32)
    np.testing.assert_array_equal(draw_integers(key, shape, -4, 5, images_per_row), expected)
