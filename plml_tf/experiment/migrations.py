"""Upgrades the config.json of earlier releases.

A new setting that affects training needs an entry here, with the value that reproduces old runs.
tests/integration/test_formats.py resumes a work directory of each format.
"""

from typing import Any

from plml_tf.data.geometry import CENTER_CROP
from plml_tf.settings.defaults import LEGACY_RULES, STAGES

type Record = dict[str, Any]


def _migrate_format_1(record: Record) -> Record:
    """Adds the settings that format 1 lacked, and `chosen`, which it did not record."""
    for stage in STAGES:
        if record[stage]["method"] != "none":
            record[stage]["optimizer"] = "sgd"
    if record["pretrain"]["method"] in ("fixmatch", "flexmatch"):
        record["pretrain"]["decay_norms"] = False
    record["backbone"] |= {"finetune": False, "input_size": 0}
    return record | {"chosen": [], "task": "novel_classes"}


def _migrate_format_2(record: Record) -> Record:
    record["data"] |= {"rules_version": LEGACY_RULES, "views": CENTER_CROP, "intensity_range": []}
    return record


def _migrate_format_3(record: Record) -> Record:
    record["backbone"]["runtime"] = "tensorflow"
    return record


_MIGRATIONS = (_migrate_format_1, _migrate_format_2, _migrate_format_3)
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_record(record: Record, version: int) -> Record:
    """Returns `record`, the content of a config.json of format `version`, in the current format."""
    for migrate in _MIGRATIONS[version - 1 :]:
        record = migrate(record)
    return record
