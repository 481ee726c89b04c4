"""The most accurate recipe from scratch: self-training in rounds, then a whitened readout.

    python -m plml_tf.main --config=best:cifar_fs,quick --config.data.path=DIR --workdir=runs/best

It is in neither paper. docs/results.md has its accuracy and ablations.
"""

from ml_collections import ConfigDict

from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    config.pretrain.method = "self_training"
    config.meta.method = "readout"
    return config
