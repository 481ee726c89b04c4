"""PLML: FlexMatch pretraining, pseudo-labels, then PLML-EP finetuning.

    python -m plml_tf.main --config=plml:cifar_fs,quick --config.data.path=DIR --workdir=runs/plml

Without `quick` the schedule is the paper's, which needs a GPU. docs/results.md has the
accuracy and the duration of the quick schedule.
"""

from ml_collections import ConfigDict

from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    config.pretrain.method = "flexmatch"
    config.meta.method = "plml_ep"
    return config
