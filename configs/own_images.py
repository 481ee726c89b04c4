"""A classifier for your own classes, from a few labeled images and any unlabeled ones.

    python -m plml_tf.main --config=own_images --config.data.path=DIR \\
      --config.data.unlabeled_path=DIR --workdir=runs/mine

Without `data.path` it exports the frozen backbone with a head. See docs/own_images.md.
"""

from ml_collections import ConfigDict

from plml_tf.errors import UserError
from plml_tf.settings.defaults import default_config


def get_config(options: str = "") -> ConfigDict:
    config = default_config(options)
    if config.data.benchmark:
        raise UserError(f"--config=own_images takes no benchmark, but got {options!r}.")
    config.task = "own_classes"
    config.quick = True
    config.backbone.name = "hf://facebook/dinov2-small"
    config.data.image_size = 0
    config.data.labels_per_class = config.data.test_per_class = 0
    config.pretrain.method = "auto"
    config.meta.method = "plml_proto"
    config.eval.episodes = 200
    config.eval.unlabeled = 30
    return config
