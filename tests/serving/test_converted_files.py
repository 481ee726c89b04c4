"""LiteRT and ONNX files, and what an export's graph may contain."""

import pickle
import re
import sys

import keras
import keras_hub
import numpy as np
import onnx
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from plml_tf import FewShotClassifier
from plml_tf.data.geometry import ResizeSpec
from plml_tf.embedding.frozen_backbone import TENSORFLOW, FrozenBackbone
from plml_tf.errors import UserError
from plml_tf.heads.inference_mode import InferenceMode
from plml_tf.heads.learner import Learner
from plml_tf.heads.prototypes import Prototypes
from plml_tf.models.backbones import Conv4, ResNet12
from plml_tf.models.presets import KerasHubBackbone
from plml_tf.serving import converted_file
from plml_tf.serving.export import Preprocessor, export_learner
from plml_tf.serving.save_path import check_labels_file, check_save_path, format_labels
from plml_tf.utils.outputs import OverwritePolicy
from tests.support import ROOT, generate_scenes, run_python

SIZE = 28
NAMES = ["<b>", "cat, 字", "dog"]
SUPPORT = generate_scenes(3, (40, 30))
# The architectures of the presets, with few layers and random weights.
PRESETS = {
    "dinov2": lambda: keras_hub.models.DINOV2Backbone(
        7, 1, 32, 2, 1024, image_shape=(SIZE, SIZE, 3), position_embedding_shape=(SIZE, SIZE)
    ),
    "resnet18": lambda: keras_hub.models.ResNetBackbone(
        [64], [7], [64, 32], [1, 1], [1, 2], "basic_block"
    ),
    "mobilenet": lambda: keras_hub.models.MobileNetBackbone(
        [[512]], [1], [[64]], [[3]], [[1]], [[0.25]], [["hard_swish"]], [[1]], 64, 16, 2, False, 64
    ),
}
BACKBONES = {"conv4": Conv4, "resnet12": lambda: ResNet12(widths=(8, 64))}
# Together these cover each way of fitting a head, and each rule for views.
CASES = {
    "conv4": (None, "center_crop"),
    "resnet12": ("centered_prototypes", "full_frame"),
    "dinov2": ("kernel_ridge", "frame_and_crop"),
    "resnet18": ("logistic_regression", "full_frame"),
    "mobilenet": ("refined_prototypes", "full_frame"),
}
FILE_NAMES = ["float32.tflite", "int8.tflite", "float32.onnx", "int8.onnx"]
RUN_FILES = """
import os, pathlib, pickle, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["plml_tf"] = sys.modules["tensorflow"] = None
import numpy, onnxruntime
from ai_edge_litert.interpreter import Interpreter

batches = pickle.loads(pathlib.Path("batches.pickle").read_bytes())
for name in sys.argv[1:]:
    if name.endswith(".onnx"):
        session = onnxruntime.InferenceSession(name)
        outputs = [session.run(["probabilities"], {"images": batch})[0] for batch in batches]
    else:
        classify = Interpreter(name).get_signature_runner("classify")
        outputs = [classify(images=batch)["probabilities"] for batch in batches]
    numpy.save(name + ".npy", numpy.concatenate(outputs))
"""


def generate_queries(count, size, rng):
    """Returns noisy copies of the support images, uint8 `[count, height, width, 3]`."""
    images = np.array([SUPPORT[index % 3].resize(size) for index in range(count)])
    return np.uint8(np.clip(images + rng.normal(0, 20, images.shape), 0, 255))


def export_backbone(name, directory):
    keras.utils.set_random_seed(0)
    resize_spec = ResizeSpec(SIZE, "bicubic", CASES[name][1])
    if name in PRESETS:
        PRESETS[name]().save_to_preset(directory / "preset")
        preset = KerasHubBackbone(str(directory / "preset"), SIZE)
        backbone = FrozenBackbone.from_preset(preset, SIZE, TENSORFLOW)
        preprocessor, embed = Preprocessor(resize_spec, backbone), lambda maps: maps[:, 0, 0]
    else:
        preprocessor, embed = Preprocessor(resize_spec), BACKBONES[name]().embed
    learner = Learner(embed, [Prototypes()], InferenceMode.INDUCTIVE)
    export_learner(learner, preprocessor, directory / "export", {})


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    """Returns a function from a backbone's name to a directory that contains its `export`."""
    root = tmp_path_factory.mktemp("backbones")

    def get_directory(name):
        if not (root / name).exists():
            export_backbone(name, root / name)
        return root / name

    return get_directory


@pytest.fixture
def classifier(get_directory):
    return FewShotClassifier(get_directory("conv4") / "export").fit(SUPPORT, NAMES)


@pytest.mark.parametrize("name", CASES)
def test_converted_files_match_predict_without_tensorflow(get_directory, name):
    directory, rng = get_directory(name), np.random.default_rng(0)
    shapes = [(1, (SIZE, SIZE)), (49, (64, 48)), (50, (23, 37))]
    batches = [generate_queries(count, size, rng) for count, size in shapes]
    classifier = FewShotClassifier(directory / "export", CASES[name][0]).fit(SUPPORT, NAMES)
    expected = classifier.predict_proba([image for batch in batches for image in batch])
    assert set(expected.argmax(1)) == {0, 1, 2}
    for file_name in FILE_NAMES:
        classifier.save(directory / file_name, quantize=file_name.startswith("int8"))
    (directory / "batches.pickle").write_bytes(pickle.dumps(batches))
    result = run_python("-c", RUN_FILES, *FILE_NAMES, python_path="", cwd=directory)
    assert result.returncode == 0, result.stderr

    for file_name in FILE_NAMES:
        actual = np.load(directory / f"{file_name}.npy")
        assert np.mean(actual.argmax(1) == expected.argmax(1)) >= 0.99, file_name
        # The tolerance is relative to the spread, which an untrained network keeps small.
        tolerance = 0.1 if file_name.startswith("int8") else 0.02
        assert np.abs(actual - expected).mean() < tolerance * expected.std(0).mean(), file_name
    assert (directory / "int8.labels.txt").read_text("utf-8").splitlines() == NAMES
    for suffix in ("tflite", "onnx"):
        int8, float32 = (directory / f"{kind}.{suffix}" for kind in ("int8", "float32"))
        assert int8.stat().st_size < 0.8 * float32.stat().st_size
    assert {node.domain for node in onnx.load(directory / "int8.onnx").graph.node} == {""}


@pytest.mark.parametrize(
    ("suffix", "module"), [("tflite", "ai_edge_litert"), ("onnx", "onnxruntime")]
)
def test_documented_call_prints_the_label(
    classifier, tmp_path, monkeypatch, capsys, suffix, module
):
    monkeypatch.chdir(tmp_path)
    classifier.save(f"model.{suffix}")
    SUPPORT[1].save("photo.jpg")
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"))
    capsys.readouterr()
    exec(next(example for example in examples if module in example), {})
    assert capsys.readouterr().out == NAMES[1] + "\n"


def assert_portable(directory):
    """Asserts that a SavedModel needs no XLA, device, bfloat16 kernel or Python callback."""
    saved_model = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    graph_def = saved_model.meta_graphs[0].graph_def
    functions = graph_def.library.function
    nodes = [*graph_def.node, *(node for function in functions for node in function.node_def)]
    assert not any(item.attr["_XlaMustCompile"].b for item in [*nodes, *functions])
    assert not [node.op for node in nodes if "PyFunc" in node.op or node.op.startswith("Xla")]
    assert not [node.device for node in nodes if "GPU" in node.device.upper()]
    dtypes = {value.type for node in nodes for value in node.attr.values()}
    assert tf.float32.as_datatype_enum in dtypes
    assert tf.bfloat16.as_datatype_enum not in dtypes


@pytest.mark.parametrize("name", CASES)
def test_export_graph_is_portable(get_directory, name):
    assert_portable(get_directory(name) / "export")


def test_export_graph_of_a_whole_run_is_portable(finished_run):
    assert_portable(finished_run / "export")


def test_export_learner_removes_xla_from_a_grouped_convolution(tmp_path):
    convolution = keras.layers.Conv2D(6, 3, groups=3)
    images = np.array([image.resize((SIZE, SIZE)) for image in SUPPORT])

    def embed(images):
        return tf.reduce_mean(convolution(images / 255), [1, 2])

    expected = embed(np.float32(images))
    learner = Learner(embed, [Prototypes()], InferenceMode.INDUCTIVE)
    export_learner(learner, Preprocessor(ResizeSpec(SIZE)), tmp_path, {})
    assert_portable(tmp_path)
    np.testing.assert_allclose(FewShotClassifier(tmp_path).transform(images), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("probabilities", "message"),
    [([1, 0, 0], "differ from the model's"), ([np.nan] * 3, "by nan"), ([1, 0], "Cannot convert")],
)
def test_save_keeps_the_old_files_if_the_check_fails(
    classifier, tmp_path, monkeypatch, probabilities, message
):
    monkeypatch.setitem(converted_file._CONVERTERS, ".onnx", lambda *_: b"new")
    monkeypatch.setattr(converted_file, "load_runner", lambda *_: lambda _: np.array(probabilities))
    for name in ("model.onnx", "model.labels.txt"):
        (tmp_path / name).write_text("old")
    with pytest.raises(UserError, match=message):
        classifier.save(tmp_path / "model.onnx", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.parametrize(
    ("file_name", "module", "extra"),
    [("a.tflite", "ai_edge_litert", "litert"), ("a.ONNX", "tf2onnx", "onnx")],
)
def test_check_save_path_names_a_missing_converter(tmp_path, monkeypatch, file_name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"needs {module}, .*\.\[{extra}\]"):
        check_save_path(tmp_path / file_name, OverwritePolicy.REFUSE)


def test_check_save_path_protects_a_users_labels_file(tmp_path):
    (tmp_path / "model.labels.txt").write_text("mine")
    with pytest.raises(UserError, match=r"model\.labels\.txt has content"):
        check_save_path(tmp_path / "model.tflite", OverwritePolicy.REFUSE)


def test_check_labels_file_protects_the_labels_of_the_other_format(tmp_path):
    (tmp_path / "model.onnx").touch()
    (tmp_path / "model.labels.txt").write_bytes(format_labels(NAMES))
    check_labels_file(tmp_path / "model.tflite", NAMES, OverwritePolicy.REFUSE)
    check_labels_file(tmp_path / "model.onnx", ["a", "b"], OverwritePolicy.REFUSE)
    with pytest.raises(UserError, match=r"different classes of .*model\.onnx"):
        check_labels_file(tmp_path / "model.tflite", ["a", "b"], OverwritePolicy.REFUSE)


@pytest.mark.parametrize("name", ["a\nb", "a\r", "a\u2028b"])
def test_format_labels_rejects_a_line_break(name):
    with pytest.raises(UserError, match="is not one line"):
        format_labels(["a", name])
