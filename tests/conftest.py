import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The tests spend more time compiling than running, so XLA's optimizations are off.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

import huggingface_hub.constants
import hypothesis
import pytest

import plml_tf  # noqa: F401  It sets variables that TensorFlow reads on import.

# isort: split
import tensorflow as tf

from plml_tf import experiment
from plml_tf.experiment import outputs
from tests.support import create_tiny_config, generate_textures, write_class_directories

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=20, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
# Both reduce Python overhead during tracing, which dominates the suite's time.
tf.debugging.disable_traceback_filtering()
gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _isolate_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Keeps the Hugging Face cache, which XDG_CACHE_HOME would otherwise move.
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def no_export(monkeypatch):
    """Skips writing the export, which takes a third of a tiny run."""
    monkeypatch.setattr(outputs, "export_learner", lambda *_, **__: None)


@pytest.fixture(scope="session")
def tiny_preset(tmp_path_factory):
    """Returns the directory of a KerasHub preset of a small random ResNet."""
    import keras
    import keras_hub

    directory = tmp_path_factory.mktemp("preset")
    keras.utils.set_random_seed(0)
    keras_hub.models.ResNetBackbone(
        [64], [3], [64, 32], [1, 1], [1, 2], "basic_block"
    ).save_to_preset(directory)
    keras_hub.layers.ResNetImageConverter(scale=1 / 128, offset=-1.0).save_to_preset(directory)
    return str(directory)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    return write_class_directories(
        tmp_path_factory.mktemp("images"), generate_images=generate_textures
    )


@pytest.fixture(scope="session")
def finished_run(image_directory, tmp_path_factory):
    """Returns the work directory of a finished PLML run. Copy it before changing it."""
    workdir = tmp_path_factory.mktemp("run")
    experiment.run(create_tiny_config(image_directory), workdir)
    return workdir
