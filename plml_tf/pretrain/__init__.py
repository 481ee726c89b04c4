"""Pretraining: methods that fit the backbone and the base-class classifier."""

from plml_tf.pretrain.base import Base
from plml_tf.pretrain.fixmatch import FixMatch
from plml_tf.pretrain.flexmatch import FlexMatch
from plml_tf.pretrain.self_training import SelfTraining
from plml_tf.pretrain.semco import SemCo
from plml_tf.training.method import Method

# The values of `pretrain.method`. A config file may add its own.
METHODS: dict[str, type[Method]] = {
    "base": Base,
    "fixmatch": FixMatch,
    "flexmatch": FlexMatch,
    "semco": SemCo,
    "self_training": SelfTraining,
}
