"""Every stage of PLML on generated glyph images, without a download.

python -m plml_tf.main --config=demo --workdir=runs/demo
"""

from ml_collections import ConfigDict

from plml_tf.data.sources.reader import GLYPHS
from plml_tf.settings.recipes import load_config


def get_config() -> ConfigDict:
    config = load_config("plml:quick")
    config.validate_every = 100
    config.checkpoint_every = 100

    config.data.path = GLYPHS
    config.data.image_size = 24
    config.data.labels_per_class = 10
    config.data.test_per_class = 20

    config.pretrain.steps = 600
    config.pretrain.batch_size = 32
    config.pretrain.view = "weak"
    config.pretrain.flip = config.meta.flip = False  # A mirrored b is a d.
    config.meta.steps = 200

    config.validation.episodes = 100
    config.eval.episodes = 200
    config.eval.unlabeled = 20
    return config
