"""The PLML paper's baseline, "Base + EP", which trains on the labeled images only.

    python -m plml_tf.main --config=labels_only:cifar_fs,quick --config.data.path=DIR --workdir=...

docs/results.md has its accuracy, and how its quick schedule was tuned.
"""

from ml_collections import ConfigDict

from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    config.pretrain.method = "base"
    config.meta.method = "ep"
    return config
