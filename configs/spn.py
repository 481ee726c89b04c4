"""SPN, and with `meta.method` M-PL: meta-training on episodes that contain unlabeled images.

    python -m plml_tf.main --config=spn:cifar_fs,quick --config.data.path=DIR \\
      --config.meta.method=mpl --config.meta.shots=1 --workdir=runs/mpl

`meta.class_aware=True` is their original setting, which reads the hidden labels.
"""

from ml_collections import ConfigDict

from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    config.meta.method = "spn"
    # The papers train one model per shot count, so evaluation follows meta.shots.
    config.validation.shots = 0
    config.eval.shots = ()
    config.validation.episodes = 200
    config.eval.episodes = 600
    return config
