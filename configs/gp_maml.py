"""GP-MAML, and with `meta.method` the rest of its family, on fully labeled base classes.

    python -m plml_tf.main --config=gp_maml:cifar_fs,quick --config.data.path=DIR \\
      --config.meta.method=gp_boil --config.meta.shots=1 --workdir=runs/gp_boil

`quick` is the first 2,000 of the paper's 30,000 updates. docs/results.md has the accuracy.
"""

from ml_collections import ConfigDict

from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    config.data.labels_per_class = 0
    config.data.test_per_class = 0
    config.meta.method = "gp_maml"
    # The paper trains one model per shot count, so evaluation follows meta.shots.
    config.validation.shots = 0
    config.eval.shots = ()
    config.validation.episodes = 100
    config.eval.episodes = 600
    config.eval.unlabeled = 0
    return config
