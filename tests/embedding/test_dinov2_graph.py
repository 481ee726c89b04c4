import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from plml_tf.data.resampling import resize_images
from plml_tf.embedding.dinov2_graph import convert_dinov2, quantize_kernel
from plml_tf.embedding.encoders import create_onnx_encoder

PIXEL_SCALE, PIXEL_OFFSET = np.float32([0.01, 0.02, 0.015]), np.float32([-1, -2.5, -2])


@pytest.mark.parametrize(
    ("image_size", "input_size", "num_registers"), [(30, 30, 0), (12, 28, 4), (60, 28, 0)]
)
def test_convert_dinov2_matches_keras(create_random_dinov2, image_size, input_size, num_registers):
    model = create_random_dinov2(input_size, num_registers)
    images = np.random.default_rng(1).integers(0, 256, (4, image_size, image_size, 3), np.uint8)
    pixels = np.clip(resize_images(np.float32(images), input_size, "bicubic"), 0, 255)
    expected = model({"images": pixels * PIXEL_SCALE + PIXEL_OFFSET}).numpy()[:, 0]
    encoder = create_onnx_encoder(convert_dinov2(model, PIXEL_SCALE, PIXEL_OFFSET, image_size), 32)
    actual = encoder.embed(images)
    # The error is relative to what distinguishes the images, not to their common offset.
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected - expected.mean(0))
    np.testing.assert_array_equal(encoder.embed(images[2:3]), actual[2:3])


@given(arrays(np.float32, (6, 3), elements=st.floats(-100, 100, width=32)))
def test_quantize_kernel_never_saturates_int16(kernel):
    weights, scales = quantize_kernel(kernel)
    pairs = weights.astype(int).reshape(3, 2, 3)
    assert 255 * np.maximum(pairs, 0).sum(1).max() < 2**15
    assert 255 * np.minimum(pairs, 0).sum(1).min() >= -(2**15)
    assert (np.abs(weights * scales - kernel) <= 0.501 * scales).all()
