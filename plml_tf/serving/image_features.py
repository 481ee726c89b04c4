"""Embeds images with an export or, without one, as the `own_images` recipe does."""

from pathlib import Path

from plml_tf.data.geometry import FRAME_AND_CROP, ResizeSpec
from plml_tf.data.reading import fit_resize_spec
from plml_tf.data.sources.source import EncodedImage
from plml_tf.embedding.frozen_backbone import FrozenBackbone, resolve_runtime
from plml_tf.models.presets import DEFAULT_INPUT_SIZE, RESIZE_METHOD, KerasHubBackbone
from plml_tf.serving.embedding import EncodedBatch, FeatureReader, encode_all
from plml_tf.serving.export_directory import ExportDirectory
from plml_tf.serving.loaded_model import LoadedExport
from plml_tf.settings.recipes import load_config


def embed_images(
    images: list[EncodedImage], model_path: Path | None, failures: list[str] | None
) -> tuple[EncodedBatch, ResizeSpec]:
    """Returns the readable `images` with their embeddings `[n, width]`, and how they were decoded.

    Args:
        model_path: An export, or None for the default backbone.
        failures: Receives the unreadable images, which otherwise raise `UserError`.
    """
    if model_path:
        export = LoadedExport(ExportDirectory.from_path(model_path))
        export.get_embedding_width()  # It refuses a saved classifier.
        spec = fit_resize_spec(export.metadata.resize_spec, images)
        return encode_all(export.read_inputs(images, spec, failures, "embed"), export.embed), spec
    preset = KerasHubBackbone(load_config("own_images").backbone.name, DEFAULT_INPUT_SIZE)
    runtime = resolve_runtime("auto", preset)
    encoder = FrozenBackbone.from_preset(preset, DEFAULT_INPUT_SIZE, runtime).create_encoder()
    spec = fit_resize_spec(ResizeSpec(DEFAULT_INPUT_SIZE, RESIZE_METHOD, FRAME_AND_CROP), images)
    batches = FeatureReader(encoder)(images, spec, failures, "embed")
    return encode_all(batches, lambda features: features[:, 0, 0]), spec
