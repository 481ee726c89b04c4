"""The metadata of an export, which is stored in `assets.extra/plml_tf.json`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from plml_tf.data.geometry import CENTER_CROP, ResizeSpec
from plml_tf.data.intensity import IntensityRange
from plml_tf.errors import UserError
from plml_tf.utils import files

FORMAT_VERSION = 4
_METADATA_PATH = Path("assets.extra", "plml_tf.json")


@dataclasses.dataclass(frozen=True)
class ExportMetadata:
    """The file's fields. The defaults describe format 1, which had only `image_size`.

    The first five fields are those of `ResizeSpec`, in its order.

    Attributes:
        inductive_head: The name of the head of `serving_default`; None in a saved classifier.
        temperatures: The `Temperature` of each calibrated head, as a pair.
        class_names: The classes of the `classify` signature, if there is one.
        classes_calibrated: Whether that signature's probabilities are calibrated.
        most_classes: The maximum number of classes in a support set, if there is a limit.
        heads: For each exported head, its `name`, `inference`, `max_images`, `signature`, and
            whether it `is_extra`, which means that it comes from `eval.extra_heads`.
        backbone_digest, feature_width: Those of the `backbone_features` signature, if there is one.
        onnx_digests: The hash of each of the ONNX models in `assets.extra`, by name.
    """

    image_size: int
    resize_method: str = "bilinear"
    views: str = CENTER_CROP
    legacy_decoding: bool = True
    intensity_ranges: Sequence[Sequence[Any]] = ()
    inductive_head: str | None = "prototypes"
    temperatures: dict[str, Any] = dataclasses.field(default_factory=dict)
    class_names: list[Any] = dataclasses.field(default_factory=list)
    classes_calibrated: bool = False
    most_classes: int | None = None
    heads: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    backbone_digest: str | None = None
    feature_width: int = 0
    onnx_digests: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def resize_spec(self) -> ResizeSpec:
        ranges = tuple(IntensityRange(*entry) for entry in self.intensity_ranges)
        return ResizeSpec(
            self.image_size, self.resize_method, self.views, self.legacy_decoding, ranges
        )

    def write(self, directory: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        files.write_json(directory / _METADATA_PATH, content)

    @staticmethod
    def read(directory: Path) -> ExportMetadata:
        files.restore_interrupted_replace(directory)
        try:
            content = files.read_json(directory / _METADATA_PATH)
            version = content.pop("format_version")
            if version <= FORMAT_VERSION:
                return ExportMetadata(**content)
        except OSError, ValueError, KeyError, TypeError:
            raise UserError(f"{directory} is not a model that plml_tf exported.") from None
        raise UserError(
            f"{directory} has format version {version}, and this plml_tf reads up to version "
            f"{FORMAT_VERSION}. Upgrade plml_tf."
        )
