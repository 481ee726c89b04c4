"""The declaration of every setting: its name, type, default, constraint and help.

The default config, validation, `--help` and the reference in docs/settings.md derive from this
table. After a change, run `python -m plml_tf.settings.reference docs/settings.md`.

The names are the keys of config.json, so a new setting also needs a migration.
"""

from typing import Any, NamedTuple

from plml_tf.data.benchmarks import BENCHMARKS
from plml_tf.data.geometry import VIEWS
from plml_tf.data.sources.reader_options import READER_CHOICES
from plml_tf.settings.constraints import (
    BELOW_ONE,
    IMAGE_SIZE,
    INTENSITY_RANGE,
    POSITIVE,
    POSITIVE_BELOW_ONE,
    POSITIVE_FRACTION,
    SEED,
    Constraint,
    at_least,
    distinct_integers,
    in_range,
    one_of,
    subset_of,
)

RULES_VERSIONS = (2, 3, 4)


class Setting(NamedTuple):
    """One row of the table.

    Attributes:
        help: Markdown, with links relative to docs/.
        constraint: None for a name in a registry, since a config file can add to those.
        default: None leaves the value to the stage's method.
    """

    name: str
    type: type
    help: str
    constraint: Constraint | None = None
    default: Any = None


class Section(NamedTuple):
    """A titled group of settings, each of which exists once per prefix."""

    title: str
    prefixes: tuple[str, ...]
    settings: list[Setting]


def _declare_choice(name: str, choices: tuple[str, ...], help_text: str) -> Setting:
    """Returns a string setting whose default is the first of `choices`."""
    return Setting(name, str, help_text, one_of(*choices), choices[0])


# fmt: off
_GENERAL = [
    _declare_choice("task", ("novel_classes", "own_classes"),
            "Build a model for unseen classes, or for [the training classes](own_images.md)."),
    Setting("seed", int, "Seeds the initial weights, batches, augmentation and dropout.", SEED, 0),
    Setting("quick", bool, "Use the methods' short schedules, which suit a CPU.", default=False),
    _declare_choice("precision", ("auto", "float32", "bfloat16"),
            "The training dtype. `auto` is `bfloat16` where the hardware supports it."),
    _declare_choice("jit_compile", ("auto", "on", "off"),
            "Compile the training step with XLA. `auto` is `on` [on a GPU](devices.md)."),
    _declare_choice("input_pipeline", ("auto", "host", "device"),
            "Where batches are gathered and augmented. `auto` is `device` on a GPU."),
    Setting("deterministic", bool, "Make GPU runs bitwise reproducible.", default=False),
    _declare_choice("distribute", ("auto", "local", "off", "multi_worker"),
            "[Which devices and workers](devices.md) train."),
    Setting("worker_timeout", int, "Seconds that workers wait for each other to start.",
            at_least(1), 50),
    Setting("checkpoint_every", int, "Steps between checkpoints. 0 saves only at a stage's end.",
            at_least(0), 500),
    Setting("validate_every", int, "Steps between validations, in both stages. 0 disables them.",
            at_least(0)),
    Setting("pretrained_from", str, "A work directory whose [pretraining to reuse](runs.md).",
            default=""),
]
_BACKBONE = [
    Setting("name", str,
            "`conv4`, `resnet12`, a [registered backbone](extending.md) or a [KerasHub preset]"
            "(own_images.md). `hf://OWNER/MODEL@REVISION` pins a commit, tag or branch. A cached "
            "preset loads offline.", default="conv4"),
    Setting("finetune", bool, "Train a preset's weights, with `adam` at 2e-5.", default=False),
    Setting("input_size", int,
            "A preset's input size in pixels. 0 is 224 for a benchmark, else `data.image_size`.",
            IMAGE_SIZE, 0),
    _declare_choice("runtime", ("auto", "tensorflow", "onnx"),
            "[What computes a frozen preset's features](pretrained.md): `tensorflow` in float32, "
            "or `onnx` in int8. `auto` is `onnx` for DINOv2 on a CPU."),
]
_DATA = [
    Setting("path", str,
            "A [directory, a label table or `tfds:NAME`](data.md). A benchmark may supply one.",
            default=""),
    Setting("unlabeled_path", str, "A directory of additional unlabeled images.", default=""),
    _declare_choice("benchmark", ("", *BENCHMARKS),
            "Fixes the class split. It is set by the option after the colon in `--config`."),
    Setting("skip_unreadable", bool, "Skip images that cannot be decoded.", default=False),
    _declare_choice("layout", READER_CHOICES["layout"],
            "[Which directories are classes](data.md)."),
    _declare_choice("label_case", READER_CHOICES["label_case"],
            "How to treat labels that differ only in letter case."),
    _declare_choice("missing_labels", READER_CHOICES["missing_labels"],
            "How to treat labels such as `NA`."),
    Setting("image_size", int,
            "The stored size in pixels. 0 follows the backbone. A benchmark may set its own.",
            IMAGE_SIZE, 84),
    _declare_choice("views", ("auto", *VIEWS),
            "[How an image becomes square](pixels.md). `auto` is `center_crop` for a benchmark, "
            "else `frame_and_crop` for a pretrained backbone and `full_frame` from scratch."),
    Setting("intensity_range", tuple,
            "The [black and white levels](pixels.md) of 16-bit, signed and float images, such as "
            '`"(0, 4095)"`. `()` fits them to the data.', INTENSITY_RANGE, ()),
    Setting("labels_per_class", int, "Labeled images per base class. 0 keeps every label.",
            at_least(0), 20),
    Setting("test_per_class", int, "Images per base class held out for `base_accuracy`.",
            at_least(0), 100),
    Setting("split_seed", int, "Seeds the selection of the labeled images.", SEED, 0),
    Setting("cache_dir", str, "The [cache](data.md) directory. Empty is `~/.cache/plml_tf`.",
            default=""),
    Setting("rules_version", int,
            "The version of the rules that list, decode and split images, and select a model. 0 "
            "keeps an existing work directory's version, and gives a new one the latest.",
            one_of(0, *RULES_VERSIONS), 0),
]
_BOTH_STAGES = [
    Setting("method", str, "The stage's [method](methods.md). `none` skips it.", default="none"),
    Setting("steps", int, "The number of optimizer updates.", at_least(1)),
    Setting("optimizer", str, "`sgd`, `adam`, `muon` or a registered optimizer."),
    Setting("learning_rate", float, "The initial learning rate.", POSITIVE),
    Setting("schedule", str,
            "`constant`, `cosine`, `partial_cosine`, `plateau`, `tenths`, `halves`, `slow_halves` "
            "or a registered schedule."),
    Setting("weight_decay", float, "The optimizer's weight decay coefficient.", at_least(0)),
    Setting("average_decay", float,
            "The decay of the weights' exponential moving average. 0 disables it.", BELOW_ONE),
    Setting("keep_best", bool, "Keep the best validated weights instead of the last."),
    Setting("validate_every", int, "Steps between validations. 0 disables them.", at_least(0)),
    Setting("view", str, "The [augmentation](methods.md) of labeled images.",
            one_of("none", "plain", "weak", "strong")),
    Setting("flip", bool, "Use horizontal flips. Disable it in both stages for text."),
    Setting("operations", int, "RandAugment operations per strong view.", at_least(0)),
    # The propagation matrix is singular at 1.
    Setting("embedding_alpha", float, "The weight of embedding propagation. 0 disables it.",
            BELOW_ONE),
]
_PRETRAIN = [
    Setting("batch_size", int, "Labeled images per step.", at_least(2)),
    Setting("rotations", bool, "`base`: train on four rotations of each image, and predict which."),
    Setting("unlabeled_ratio", int, "Unlabeled images per labeled image in a step.", at_least(1)),
    Setting("threshold", float, "The minimum confidence of a pseudo-label.", in_range(0, 1)),
    Setting("threshold_warmup", bool,
            "`flexmatch`: keep thresholds low while most images have no confident prediction."),
    Setting("weak_view_apart", bool,
            "Normalize the weak views separately, which avoids their backward pass."),
    Setting("supervised_share", float,
            "The initial fraction of steps without unlabeled images. At 0, a short run collapses "
            "onto a few classes.", BELOW_ONE),
    Setting("decay_norms", bool,
            "Decay biases and normalization weights too, as methods without this setting do."),
    Setting("class_vectors", str,
            "`semco`: a KerasHub text embedder, or a word-vector file in ConceptNet Numberbatch's "
            "text format, optionally gzipped."),
    Setting("semantic_weight", float, "`semco`: the weight λ of the semantic loss.", at_least(0)),
    Setting("semantic_threshold", float,
            "`semco`: the minimum cosine similarity of a semantic pseudo-label.", in_range(-1, 1)),
    Setting("group_distance", float,
            "`semco`: the cosine distance below which classes form a group. 0 is 0.15, 0.2 or "
            "0.28, for vectors of under 100, under 256 or more dimensions.", in_range(0, 2)),
    Setting("rounds", int, "`self_training`: the number of pseudo-labeling rounds.", at_least(1)),
    Setting("first_share", float,
            "`self_training`: the fraction of each class that the first round selects. It grows "
            "linearly to 1.", POSITIVE_FRACTION),
    Setting("temperature", float, "`self_training`: the temperature of the soft labels.", POSITIVE),
    Setting("evenness", float,
            "`self_training`: 1 forces equal class sizes, and 0 keeps the predicted ones.",
            in_range(0, 1)),
]
_META = [
    Setting("ways", int, "Classes per training episode.", at_least(2)),
    Setting("shots", int, "Support images per class.", at_least(1)),
    Setting("queries", int, "Query images per class.", at_least(1)),
    Setting("episodes_per_step", int, "Episodes per optimizer update.", at_least(1)),
    Setting("pseudo_labels", bool, "Also use pseudo-labeled images. It needs a pretraining."),
    Setting("base_weight", float, "The weight of the base-class loss.", at_least(0)),
    Setting("label_alpha", float, "The weight of label propagation.", POSITIVE_BELOW_ONE),
    Setting("transformer", bool, "`ep`, `plml_ep`: apply the Transformer layer."),
    Setting("transformer_dropout", float, "The Transformer layer's dropout rate.", BELOW_ONE),
    Setting("noise_dropout", bool, "Exclude the queries most likely mislabeled from the loss."),
    Setting("drop_rate", float,
            "Noise dropout excludes ⌊`drop_rate` * `queries`⌋ queries per class.", BELOW_ONE),
    Setting("softmax_over_queries", bool, "Use the loss of the PLML paper's released code."),
    Setting("inner_rate", float, "The inner loop's learning rate.", POSITIVE),
    Setting("inner_steps", int, "Inner-loop steps. For `mpl`, only in training.", at_least(1)),
    Setting("first_order", bool, "Treat the inner gradients as constants."),
    # An image is its own nearest neighbor.
    Setting("neighbors", int, "Neighbors per image in the graph of TPN and the GP methods.",
            at_least(2)),
    Setting("graph_trains_body", bool, "The GP methods' graph loss also trains the backbone."),
    Setting("unlabeled", int,
            "`spn`, `mpl`: unlabeled images per class in training and validation episodes.",
            at_least(1)),
    Setting("class_aware", bool,
            "`spn`, `mpl`: sample those from the episode's classes, using their hidden labels."),
    Setting("inner_picks", int, "`mpl`: images picked per class at each inner step.", at_least(1)),
    Setting("outer_picks", int, "`mpl`: images picked per class for the outer loss.", at_least(1)),
    Setting("test_steps", int, "`mpl`: inner-loop steps in evaluation.", at_least(1)),
    Setting("shrinkage", float, "`readout`: shrinks the whitening toward the identity.", POSITIVE),
]
_EVALUATION = [
    Setting("validation.episodes", int, "Episodes per validation.", at_least(1), 600),
    Setting("validation.ways", int, "Classes per episode.", at_least(2), 5),
    Setting("validation.shots", int, "Support images per class. 0 follows `meta.shots`.",
            at_least(0), 5),
    Setting("validation.queries", int, "Query images per class.", at_least(1), 15),
    # A confidence interval needs two.
    Setting("eval.episodes", int, "Episodes per reported accuracy.", at_least(2), 1000),
    Setting("eval.ways", int, "Classes per episode.", at_least(2), 5),
    Setting("eval.shots", tuple, "The shot counts to evaluate. `()` follows `meta.shots`.",
            distinct_integers(1), (1, 5)),
    Setting("eval.queries", int, "Query images per class, on average.", at_least(1), 15),
    Setting("eval.unlabeled", int,
            "Unlabeled images per class in semi-supervised episodes. 0 skips those episodes.",
            at_least(0), 100),
    Setting("eval.dirichlet", float,
            "The concentration of class-imbalanced queries. 0 skips those episodes.",
            at_least(0), 2.0),
    _declare_choice("eval.split", ("novel", "validation"),
            "The classes to evaluate on. Use `validation` for [tuning](runs.md)."),
    _declare_choice("eval.benchmark", ("", *BENCHMARKS),
            "Evaluate on [another benchmark](runs.md)."),
    Setting("eval.path", str, "Evaluate on another dataset, given like `data.path`.", default=""),
    Setting("eval.seed", int, "Seeds the episodes.", SEED, 0),
    Setting("eval.ablations", tuple, "The [ablations](methods.md) of the MAML family to evaluate.",
            subset_of("w_qry", "w_ap"), ()),
    Setting("eval.max_picks", tuple, "The MAML family: limits on the queries picked per class.",
            distinct_integers(0), ()),
    Setting("eval.extra_heads", tuple,
            "[Training-free](methods.md) or [registered](extending.md) heads to evaluate too, such "
            "as `\"('alpha_tim', 'pt_map')\"`.", default=()),
]
# fmt: on

SECTIONS = (
    Section("General", ("",), _GENERAL),
    Section("Backbone", ("backbone.",), _BACKBONE),
    Section("Data", ("data.",), _DATA),
    Section("Both stages", ("pretrain.", "meta."), _BOTH_STAGES),
    Section("Pretraining", ("pretrain.",), _PRETRAIN),
    Section("Meta-training", ("meta.",), _META),
    Section("Validation and evaluation", ("",), _EVALUATION),
)
# By dotted name.
SETTINGS = {
    prefix + setting.name: setting
    for section in SECTIONS
    for prefix in section.prefixes
    for setting in section.settings
}
