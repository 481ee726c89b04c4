"""The table of settings, and the defaults, validation and help that derive from it."""

import re

import pytest

from plml_tf import meta, pretrain
from plml_tf.errors import UserError
from plml_tf.settings.defaults import default_config
from plml_tf.settings.recipes import load_config
from plml_tf.settings.reference import format_settings_help
from plml_tf.settings.table import SECTIONS, SETTINGS
from plml_tf.settings.validation import validate_config
from tests.support import create_method, run_python


def assert_valid(name, value):
    setting = SETTINGS[name]
    assert isinstance(value, (int, float) if setting.type is float else setting.type), name
    assert setting.constraint is None or setting.constraint.is_satisfied(value), name


def test_table_declares_each_setting_once_with_a_valid_default():
    assert len(SETTINGS) == sum(len(s.prefixes) * len(s.settings) for s in SECTIONS)
    for name, setting in SETTINGS.items():
        if setting.default is not None:
            assert_valid(name, setting.default)


def test_table_declares_exactly_the_settings_that_methods_read():
    data, used_names = create_method("proto").data, {"pretrain.method", "meta.method"}
    for stage, methods in (("pretrain", pretrain.METHODS), ("meta", meta.METHODS)):
        for method in methods.values():
            for quick in (False, True):
                for name, value in method.defaults(quick, data).items():
                    assert_valid(f"{stage}.{name}", value)
                    used_names.add(f"{stage}.{name}")
    assert used_names == {name for name in SETTINGS if name.startswith(("pretrain.", "meta."))}


@pytest.mark.parametrize(
    ("name", "valid", "invalid", "description"),
    [
        ("meta.steps", 1, 0, "1 or more"),
        ("pretrain.threshold", 1.0, 1.01, "from 0 to 1"),
        ("pretrain.learning_rate", 1e-9, float("nan"), "above 0"),
        ("meta.embedding_alpha", 0.0, 1.0, "at least 0 and below 1"),
        ("data.image_size", 0, 15, "from 16 to 1024, or 0"),
        ("data.intensity_range", (0, 4095), (9, 9), "(black, white) with black below white"),
        ("eval.split", "validation", "test", "one of: novel, validation"),
        ("eval.shots", (1, 2), (1, 1), "distinct integers of 1 or more"),
        ("eval.ablations", ("w_ap",), ("w_ap", "ap"), "any of: w_qry, w_ap"),
    ],
)
def test_validate_config_names_the_setting_value_and_constraint(name, valid, invalid, description):
    config = load_config("demo")
    config.update_from_flattened_dict({name: valid})
    validate_config(config)
    config.update_from_flattened_dict({name: invalid})
    expected = f"{name} is {invalid!r}; it must be {description}"
    with pytest.raises(UserError, match=re.escape(expected)):
        validate_config(config)


def test_validate_config_points_to_suggest_if_there_are_only_unlabeled_images():
    config = load_config("own_images")
    config.data.unlabeled_path = "photos"
    with pytest.raises(UserError, match=r"data\.path is ''.*plml_tf\.suggest"):
        validate_config(config)


def test_help_shows_values_constraints_and_plug_in_settings():
    config = default_config("fc100")
    config.meta.scale = 10.0
    help_text = format_settings_help(config)
    assert re.search(r"--config.data.image_size=32\n +The stored size", help_text)
    assert "Classes per training episode. [int, 2 or more]" in help_text
    assert help_text.endswith("--config.meta.scale=10.0")
    assert ".md" not in help_text


def test_settings_and_sweep_import_without_tensorflow():
    script = "import sys, plml_tf.settings.reference, plml_tf.sweep; print(*sys.modules)"
    modules = set(run_python("-c", script).stdout.split())
    assert "plml_tf.settings.table" in modules
    assert not modules & {"tensorflow", "keras", "sklearn"}
