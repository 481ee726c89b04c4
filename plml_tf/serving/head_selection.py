"""Lists the heads of an export, and selects one for a task."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from plml_tf.constants import MAX_GRAPH_IMAGES
from plml_tf.errors import UserError
from plml_tf.heads.inference_mode import InferenceMode, format_temperature_key
from plml_tf.heads.mixture import Mixture
from plml_tf.heads.training_free import TRAINING_FREE_HEADS
from plml_tf.serving.fitted_heads import KERNEL_RIDGE_HEAD, PREFITTED_HEADS, REFINED_HEAD
from plml_tf.serving.metadata import ExportMetadata
from plml_tf.serving.predictor import SupportFeatures

_log = logging.getLogger(__name__)


class HeadSpec(NamedTuple):
    """An entry of `ExportMetadata.heads`. Without a `signature`, this package computes the head."""

    name: str
    inference: InferenceMode
    signature: str | None = None
    max_images: int | None = None
    is_extra: bool = False

    @property
    def temperature_key(self) -> str:
        return format_temperature_key(self.name, self.inference)

    @property
    def is_prefitted(self) -> bool:
        """Whether it is fitted to the support set and unlabeled images before any query."""
        return self.name in PREFITTED_HEADS and not self.is_extra

    @property
    def can_stream(self) -> bool:
        """Whether queries are independent once it is fitted."""
        return self.inference == InferenceMode.INDUCTIVE or self.is_prefitted


class HeadSelector:
    """Selects among an export's heads, or always returns the one called `name`.

    Attributes:
        has_embeddings: The selected heads take embeddings, and not pixels.
    """

    def __init__(
        self, metadata: ExportMetadata, signatures: Collection[str], name: str | None
    ) -> None:
        self._temperatures = metadata.temperatures
        self._heads = _list_heads(metadata, signatures)
        self.named_head = None if name is None else _find_named_head(name, self._heads)
        self.has_embeddings = "inductive_from_embeddings" in signatures
        if self.named_head:
            signature = self.named_head.signature
            self.has_embeddings = not signature or signature.endswith("_from_embeddings")

    def find_head(self, inference: InferenceMode) -> HeadSpec:
        """Returns the head for an inference mode, whatever the size of the task."""
        head = self.named_head or _find_default_head(inference, self._heads)
        if head is None and not self.has_embeddings:
            raise UserError("This model has no head that learns from unlabeled images.")
        if head is None or head.name == REFINED_HEAD:
            return self._get_refined_head(inference)
        if head.is_prefitted and head.name == KERNEL_RIDGE_HEAD:
            return head._replace(inference=inference)
        is_supported = (
            inference in (InferenceMode.INDUCTIVE, head.inference)
            or head.inference == InferenceMode.SEMI_SUPERVISED
        )
        if self.named_head and not is_supported:
            raise UserError(
                f"The head {head.name} is {head.inference} by itself, and takes neither unlabeled "
                "images nor another inference mode."
            )
        return head

    def select_head(
        self, features: SupportFeatures, query_count: int = 0, transductive: bool = False
    ) -> HeadSpec:
        """Returns the head that the run evaluated or, beyond its limits, the refined head."""
        inference = InferenceMode.TRANSDUCTIVE if transductive else InferenceMode.INDUCTIVE
        if len(features.unlabeled):
            inference = InferenceMode.SEMI_SUPERVISED
        head = self.find_head(inference)
        if head.can_stream:
            return head
        image_count = len(features.support) + len(features.unlabeled) + query_count
        if head.inference == InferenceMode.SEMI_SUPERVISED and not len(features.unlabeled):
            image_count += query_count  # The queries are its unlabeled images too.
        if head.max_images and image_count > head.max_images:
            limit = f"{head.max_images} images"
        elif not head.max_images and features.exceeds_matrix_limit(image_count):
            limit = f"{features.max_matrix_rows} images of {features.num_classes} classes"
        else:
            return head
        problem = f"The head {head.name} takes at most {limit}, and this task has {image_count}."
        if self.named_head or not self.has_embeddings:
            raise UserError(f"{problem} Split the queries into batches, or use an inductive head.")
        _log.warning("%s The head %s replaces it.", problem, REFINED_HEAD)
        return self._get_refined_head(inference)

    def select_saved_head(self) -> HeadSpec:
        """Returns the head that a saved classifier has in place of one that cannot stream."""
        if self.named_head or not self.has_embeddings:
            raise UserError(
                "A semi-supervised or transductive head cannot be saved: a server may mix callers' "
                "images. Save with an inductive head and, for the MAML family, no unlabeled images."
            )
        return self._get_refined_head(InferenceMode.SEMI_SUPERVISED)

    def _get_refined_head(self, inference: InferenceMode) -> HeadSpec:
        """Returns the refined head. Most runs calibrate it only in the semi-supervised mode."""
        head = HeadSpec(REFINED_HEAD, inference)
        if (
            inference == InferenceMode.TRANSDUCTIVE
            and head.temperature_key not in self._temperatures
        ):
            return head._replace(inference=InferenceMode.SEMI_SUPERVISED)
        return head


def _list_heads(metadata: ExportMetadata, signatures: Collection[str]) -> list[HeadSpec]:
    """Returns the exported heads. Formats 1 and 2 do not list them."""
    if metadata.heads or metadata.inductive_head is None:
        heads = [HeadSpec(**entry) for entry in metadata.heads]
        return [head._replace(inference=InferenceMode(head.inference)) for head in heads]
    inductive_name = metadata.inductive_head
    # These two serve every inference mode, and have no limit on images.
    serves_all_modes = inductive_name in (REFINED_HEAD, Mixture.name)
    heads = []
    for inference in InferenceMode:
        image_signature = "serving_default" if inference == InferenceMode.INDUCTIVE else inference
        candidates = (f"{inference}_from_embeddings", image_signature)
        signature = next((name for name in candidates if name in signatures), None)
        if signature and (inference == InferenceMode.INDUCTIVE or serves_all_modes):
            heads.append(HeadSpec(inductive_name, inference, signature))
        elif signature:
            suffix = format_temperature_key("", inference)
            keys = (key for key in metadata.temperatures if key.endswith(suffix))
            name = next(keys, signature).removesuffix(suffix)
            heads.append(HeadSpec(name, inference, signature, MAX_GRAPH_IMAGES))
    return heads


def _find_named_head(name: str, exported: list[HeadSpec]) -> HeadSpec:
    """Returns the head that `--head=name` selects."""
    heads = {
        head.name: HeadSpec(head.name, head.inference) for head in TRAINING_FREE_HEADS.values()
    }
    heads |= {key: HeadSpec(key, InferenceMode.INDUCTIVE) for key in PREFITTED_HEADS}
    heads |= {head.name: head for head in exported if head.is_extra}
    if name not in heads:
        raise UserError(
            f"head is {name!r}; it must be one of: {', '.join(heads)}. To export a plug-in head, "
            "add it to the run's eval.extra_heads."
        )
    return heads[name]


def _find_default_head(inference: InferenceMode, exported: list[HeadSpec]) -> HeadSpec | None:
    """Returns the run's default head for `inference`.

    A transductive head and a semi-supervised one substitute for each other: the first takes
    unlabeled images as further queries, and the second takes queries as unlabeled images.
    """
    is_inductive = inference == InferenceMode.INDUCTIVE
    heads = [
        h
        for h in exported
        if not h.is_extra and (h.inference == InferenceMode.INDUCTIVE) == is_inductive
    ]
    return min(heads, key=lambda head: head.inference != inference, default=None)
