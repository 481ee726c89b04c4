"""Builds the default config from the table of settings."""

from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.errors import UserError
from plml_tf.settings.table import RULES_VERSIONS, SETTINGS

STAGES = ("pretrain", "meta")
# The `data.rules_version` of a run that began under format 1 or 2, under format 3, and later.
LEGACY_RULES, FORMAT_3_RULES, CURRENT_RULES = RULES_VERSIONS
# What `data.image_size=0` means for a backbone that trains from scratch, by device type.
FROM_SCRATCH_IMAGE_SIZES = {"cpu": 32, "gpu": 84}


def default_config(options: str = "") -> ConfigDict:
    """Returns the config that a recipe starts from.

    Args:
        options: The text after the colon in `--config`: a benchmark, `quick`, or both with a comma.
    """
    words = [word.strip() for word in options.split(",") if word.strip()]
    benchmark_names = [word for word in words if word != "quick"]
    if len(benchmark_names) > 1 or not set(benchmark_names) <= set(BENCHMARKS):
        raise UserError(
            f"--config has the options {options!r}. It takes one benchmark "
            f"({', '.join(BENCHMARKS)}), quick, or both separated by a comma."
        )
    values: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        section_name, _, key = name.rpartition(".")
        section = values.setdefault(section_name, {}) if section_name else values
        section[key] = placeholder(setting.type) if setting.default is None else setting.default
    config = ConfigDict(values)
    config.quick = "quick" in words
    if benchmark_names:
        benchmark = BENCHMARKS[benchmark_names[0]]
        config.data.benchmark, config.data.path = benchmark.name, benchmark.default_path
        config.update_from_flattened_dict(benchmark.settings)
    return config


def flatten_dict(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dictionaries, keyed by dotted name."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, dict):
            flat |= flatten_dict(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
