"""Pins the names that are data. Changing one changes results, or makes saved runs unreadable."""

import dataclasses
import tomllib

import pytest

from plml_tf import constants
from plml_tf.constants import RandomPurpose
from plml_tf.heads.refined import RefinedPrototypes
from plml_tf.heads.training_free import TRAINING_FREE_HEADS
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.settings.defaults import flatten_dict
from plml_tf.settings.recipes import load_config
from plml_tf.training.train_state import TrainState
from plml_tf.utils import randomness
from tests.support import ROOT, SMALL_RESNET, create_method

RELEASED = tomllib.loads((ROOT / "tests/fixtures/released_names.toml").read_text("utf-8"))


def list_checkpoint_keys(prefix, layer_name):
    names = RELEASED["weights"][layer_name].split()
    return [f"{prefix}/{index}_{name}" for index, name in enumerate(names)]


def test_seed_purposes_are_unchanged():
    expected = {
        RandomPurpose.CLASSES: "classes",
        RandomPurpose.FOLDS: "folds",
        RandomPurpose.UNLABELED_ORDER: "unlabeled order",
        RandomPurpose.LABELED_BATCH: "labeled",
        RandomPurpose.UNLABELED_BATCH: "unlabeled",
        RandomPurpose.ADMITTED: "admitted",
        RandomPurpose.EPISODE: "episode",
        RandomPurpose.EPISODE_UNLABELED: "unlabeled of episode",
        RandomPurpose.DROPOUT: "dropout",
        RandomPurpose.READOUT: "readout",
        RandomPurpose.SCORED_EPISODE: "scored episode",
        RandomPurpose.NEIGHBOR_BLOCKS: "neighbor blocks",
        RandomPurpose.GLYPHS: "glyphs",
    }
    assert list(expected) == list(expected.values())
    assert constants.format_class_purpose("café") == r"images of 'caf\xe9'"
    assert constants.format_step_purposes("meta") == ("meta views", "meta loss")


def test_derive_seed_is_unchanged():
    assert randomness.derive_seed(1, RandomPurpose.DROPOUT, 2, 3).tolist() == [
        338254874,
        1005795036,
    ]


@pytest.mark.parametrize("name", RELEASED["heads"])
def test_head_names_and_checkpoint_keys_are_unchanged(name):
    method = create_method(name)
    assert {head.name for head in method.learner().heads} == set(RELEASED["heads"][name].split())
    expected = list_checkpoint_keys("backbone", "conv4")
    for prefix in RELEASED["layers"][name].split():
        expected += list_checkpoint_keys(prefix, prefix)
    # The order matters too: the optimizer's variables are saved by index.
    assert list(method.get_named_weights()) == expected


def test_resnet12_checkpoint_keys_are_unchanged():
    keys = create_method("base", SMALL_RESNET).get_named_weights()
    actual = [key for key in keys if key.startswith("backbone/")]
    assert actual == list_checkpoint_keys("backbone", "resnet12")


def test_selectable_head_names_are_unchanged():
    assert set(RELEASED["training_free_heads"].split()) <= TRAINING_FREE_HEADS.keys()
    assert RefinedPrototypes.name == "refined_prototypes"


@pytest.mark.parametrize(
    ("key", "record_class"),
    [("metadata_fields", ExportMetadata), ("train_state_fields", TrainState)],
)
def test_serialized_fields_are_unchanged(key, record_class):
    assert set(RELEASED[key].split()) <= {field.name for field in dataclasses.fields(record_class)}


def test_config_keys_are_unchanged():
    assert (
        set(RELEASED["config_keys"].split()) <= flatten_dict(load_config("plml").to_dict()).keys()
    )
