"""Tests of the pretrained backbones. Two of them download from the Hugging Face hub."""

import shutil
import sys

import huggingface_hub
import numpy as np
import pytest
import tensorflow as tf

from plml_tf import experiment
from plml_tf.data.resampling import resize_images
from plml_tf.errors import UserError
from plml_tf.models.presets import KerasHubBackbone
from plml_tf.serving.classifier import FewShotClassifier
from plml_tf.utils import files
from tests.support import create_own_images_config, create_tiny_config, generate_color_images

# The sum of each eighth of the test image's features, as `transformers` and `timm` compute them.
# benchmarks.accuracy.preset_features prints these values.
REFERENCE_SUMS = {
    "hf://facebook/dinov2-small": [12.36, -6.17, 13.88, -13.76, -8.07, -29.57, -8.41, 33.77],
    "hf://timm/resnet18.a1_in1k": [3.61, 4.44, 4.16, 6.78, 10.59, 2.5, 3.4, 4.04],
}


@pytest.mark.parametrize(("name", "tolerance"), list(zip(REFERENCE_SUMS, (0.7, 0.01), strict=True)))
def test_preset_features_match_the_reference_implementation(name, tolerance):
    # KerasHub interpolates DINOv2's position embeddings with a different cubic kernel than PyTorch.
    rows, columns = np.mgrid[:224, :224]
    image = np.dstack([rows, columns, 255 * ((rows // 28 + columns // 56) % 2)]).astype(np.uint8)
    features = KerasHubBackbone(name, 224).embed(image[None]).numpy()
    np.testing.assert_allclose(features.reshape(8, -1).sum(1), REFERENCE_SUMS[name], atol=tolerance)


def test_run_without_data_exports_the_default_backbone_with_a_head(tmp_path):
    config = create_own_images_config("hf://facebook/dinov2-small", data__image_size=56)
    assert experiment.run(config, tmp_path)["calibrated"] is False
    images = generate_color_images(3, 3)
    classifier = FewShotClassifier.load(tmp_path / "export").fit(images[:, 0], list("abc"))
    assert classifier.predict(images[:, 1]).tolist() == list("abc")
    assert not classifier.calibrated


def test_preset_without_keras_hub_names_the_extra_and_the_alternative(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    with pytest.raises(UserError, match=r"\.\[pretrained\].*backbone\.name=conv4"):
        KerasHubBackbone("hf://facebook/dinov2-small", 224)


def test_preset_rejects_a_directory_without_preset_files(tmp_path):
    with pytest.raises(UserError, match="cannot be loaded"):
        KerasHubBackbone(str(tmp_path), 32)


@pytest.mark.parametrize(("finetune", "learning_rate"), [(False, 0.01), (True, 0.3)])
def test_run_trains_a_preset_and_exports_the_backbone_that_it_reports(
    tiny_preset, image_directory, tmp_path, finetune, learning_rate
):
    config = create_tiny_config(
        image_directory, backbone__name=tiny_preset, backbone__finetune=finetune
    )
    config.pretrain.learning_rate, config.eval.dirichlet = learning_rate, 0.0
    scores = experiment.run(config, tmp_path)["validation"]
    assert scores["exported"] == "frozen" or scores["trained"] > scores["frozen"]
    checkpoint = files.read_arrays(tmp_path / "checkpoints/meta-final.npz")
    assert (sum(name.startswith("backbone/") for name in checkpoint) > 1) == finetune
    images = generate_color_images(3, 1)[:, 0]
    embed = tf.saved_model.load(str(tmp_path / "export")).signatures["embed"]
    exported_features = tf.nn.l2_normalize(embed(images=images)["embeddings"], -1)
    frozen_features = tf.nn.l2_normalize(KerasHubBackbone(tiny_preset, 16).embed(images), -1)
    is_frozen = np.allclose(exported_features, frozen_features, atol=1e-5)
    assert is_frozen == (scores["exported"] == "frozen")


@pytest.mark.parametrize("size", [9, 32])
def test_resize_images_matches_tensorflow_on_float_pixels(size):
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 16, 21, 3)).astype(np.float32)
    expected = tf.image.resize(pixels, [size, size], "bicubic", antialias=True)
    actual = resize_images(tf.constant(pixels), size, "bicubic")
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_preset_compiles_with_xla_when_it_resizes(tiny_preset):
    preset = KerasHubBackbone(tiny_preset, 24)
    images = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    compiled = tf.function(preset.embed, jit_compile=True)(images)
    np.testing.assert_allclose(compiled, preset.embed(images), atol=1e-4)


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Keras, when it saves weights.
def test_preset_with_registers_returns_the_class_token(tmp_path):
    import keras_hub

    # The class token, 4 registers and 2 x 2 patches are 9 tokens, a square number.
    keras_hub.models.DINOV2Backbone(
        14, 1, 8, 1, 8, num_register_tokens=4, image_shape=(28, 28, 3),
        position_embedding_shape=(28, 28),
    ).save_to_preset(tmp_path)  # fmt: skip
    images = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 3), np.uint8)
    preset = KerasHubBackbone(str(tmp_path), 28)
    legacy = KerasHubBackbone(str(tmp_path), 28, ignore_registers=True)
    pixels = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    tokens = preset.model({"images": pixels.astype(np.float32)}).numpy()
    np.testing.assert_allclose(preset.embed(images), tokens[:, 0], atol=1e-4)
    np.testing.assert_allclose(legacy.embed(images), tokens.mean(1), atol=1e-4)
    assert preset.digest != legacy.digest


@pytest.mark.parametrize("revision", ["", "@v1", "@" + "a" * 40])
def test_cached_preset_loads_without_a_request(tiny_preset, tmp_path, monkeypatch, revision):
    repository = tmp_path / "models--owner--model"
    commit = "a" * 40 if revision else "b" * 40
    shutil.copytree(tiny_preset, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text("a" * 40)
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("httpx2.Client.send", lambda *_, **__: pytest.fail("Sent a request."))
    assert KerasHubBackbone(f"hf://owner/model{revision}", 16).width == 32


def test_maml_family_trains_and_predicts_on_a_frozen_preset(image_directory, tiny_preset, tmp_path):
    settings = {"backbone.name": tiny_preset, "backbone.input_size": 16, "meta.method": "gp_anil"}
    settings |= {"meta.episodes_per_step": 1, "validate_every": 0, "eval.episodes": 2}
    experiment.run(create_tiny_config(image_directory, "gp_maml:quick", **settings), tmp_path)
    images = generate_color_images(3, 3)
    classifier = FewShotClassifier.load(tmp_path / "export").fit(images[:, 0], list("abc"))
    signature = tf.saved_model.load(str(tmp_path / "export")).signatures["serving_default"]
    expected = signature(
        support_images=images[:, 0], support_labels=np.int32([0, 1, 2]), query_images=images[:, 1]
    )
    np.testing.assert_allclose(
        classifier.predict_proba(images[:, 1]), expected["probabilities"], atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # Keras, when it saves weights.
def test_preset_computes_grouped_convolutions_without_xla(tmp_path):
    import keras_hub

    model = keras_hub.models.MobileNetBackbone(
        [[16, 24]], [2], [[8, 8]], [[3, 5]], [[2, 1]], [[None, 0.25]], [["relu", "hard_swish"]],
        [[1, 2]], output_num_filters=16, depthwise_filters=8, depthwise_stride=2,
        depthwise_residual=False, last_layer_filter=16, input_num_filters=8,
    )  # fmt: skip
    model.save_to_preset(tmp_path)
    backbone = KerasHubBackbone(str(tmp_path), 32)
    images = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype(np.float32)
    expected = model(images * backbone.pixel_scale + backbone.pixel_offset).numpy().mean((1, 2))
    embed = tf.function(backbone.embed).get_concrete_function(tf.TensorSpec(images.shape))
    np.testing.assert_allclose(
        embed(tf.constant(images)), expected, atol=1e-4 * np.abs(expected).max()
    )
    functions = embed.graph.as_graph_def().library.function
    assert not any(function.attr["_XlaMustCompile"].b for function in functions)
