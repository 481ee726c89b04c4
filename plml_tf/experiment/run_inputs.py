"""Opens a run's image store and its initial backbone."""

import functools
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from plml_tf.data.array_cache import IndexedArray
from plml_tf.data.geometry import CENTER_CROP, FRAME_AND_CROP, FULL_FRAME, ResizeSpec
from plml_tf.data.intensity import SAMPLE_TYPES, IntensityRange
from plml_tf.data.sources.reader import open_source
from plml_tf.data.sources.reader_options import ReaderOptions
from plml_tf.data.sources.source import Source
from plml_tf.data.store import Store, open_store
from plml_tf.distribute.worker_group import LOCAL_GROUP, WorkerGroup
from plml_tf.embedding.feature_cache import FeatureCache, get_default_cache_directory
from plml_tf.embedding.frozen_backbone import FrozenBackbone, resolve_runtime
from plml_tf.errors import UserError
from plml_tf.models.backbones import BACKBONES, Backbone
from plml_tf.models.frozen import FeatureAdapter
from plml_tf.models.presets import DEFAULT_INPUT_SIZE, RESIZE_METHOD, KerasHubBackbone
from plml_tf.serving.export import Preprocessor
from plml_tf.settings.defaults import CURRENT_RULES, FROM_SCRATCH_IMAGE_SIZES, LEGACY_RULES
from plml_tf.utils import hardware


class RunInputs:
    """A run's store and backbone. The constructor resolves the automatic settings in `config`.

    Attributes:
        preset: The pretrained backbone, if there is one. This copy is never trained.
        is_frozen: Whether training reads the preset's features instead of pixels.
    """

    def __init__(self, config: ConfigDict, worker_group: WorkerGroup = LOCAL_GROUP) -> None:
        data, backbone = config.data, config.backbone
        data.rules_version = data.rules_version or CURRENT_RULES
        self._is_legacy = data.rules_version == LEGACY_RULES
        source = None
        if data.path:
            options = ReaderOptions.from_config(data)
            source = open_source(data.path, data.unlabeled_path, data.benchmark, options=options)
        self._backbone_name = backbone.name
        self.preset: KerasHubBackbone | None = None
        if backbone.name in BACKBONES:
            device_type = "gpu" if hardware.has_gpu() else "cpu"
            data.image_size = data.image_size or FROM_SCRATCH_IMAGE_SIZES[device_type]
        else:
            data.image_size = data.image_size or backbone.input_size or DEFAULT_INPUT_SIZE
            default = DEFAULT_INPUT_SIZE if data.benchmark else data.image_size
            backbone.input_size = backbone.input_size or default
            self.preset = KerasHubBackbone(backbone.name, backbone.input_size, self._is_legacy)
        backbone.runtime = resolve_runtime(backbone.runtime, self.preset)
        self._runtime, self._worker_group = backbone.runtime, worker_group
        self.is_frozen = self.preset is not None and not backbone.finetune
        data.views = self._resolve_views(config)
        self._resize_spec = ResizeSpec(
            data.image_size,
            RESIZE_METHOD if self.preset else "bilinear",
            data.views,
            self._is_legacy,
            _build_fixed_ranges(data.intensity_range),
        )
        self._skip_unreadable = data.skip_unreadable
        self._cache_directory = Path(data.cache_dir or get_default_cache_directory()).expanduser()
        self.store = self.open_store(source) if source else Store.create_empty(data.image_size)
        if source:
            self._resize_spec = self._resize_spec._replace(
                intensity_ranges=self.store.intensity_ranges
            )

    def _resolve_views(self, config: ConfigDict) -> str:
        """Resolves `data.views`, and raises `UserError` for a value that the run cannot have."""
        data = config.data
        if self._is_legacy:
            if data.views not in ("auto", CENTER_CROP) or data.intensity_range:
                raise UserError(
                    f"data.views and data.intensity_range need data.rules_version={CURRENT_RULES}. "
                    "Use a new work directory."
                )
            return CENTER_CROP
        if data.views == FRAME_AND_CROP and not self.preset:
            raise UserError(
                f"data.views={FRAME_AND_CROP} needs a pretrained backbone, and backbone.name is "
                f"{self._backbone_name}. Use {FULL_FRAME}."
            )
        if data.views != "auto":
            return data.views
        if data.benchmark:
            return CENTER_CROP
        # Only frozen features use the second view. The own_classes task always has them.
        has_frozen_features = self.is_frozen or (self.preset and config.task == "own_classes")
        return FRAME_AND_CROP if has_frozen_features else FULL_FRAME

    def open_store(self, source: Source) -> Store:
        return open_store(source, self._resize_spec, self._cache_directory, self._skip_unreadable)

    def get_digests(self) -> dict[str, str]:
        pretrained = {"backbone_digest": self.preset.digest} if self.preset else {}
        return {"data_digest": self.store.digest, **pretrained}

    def compute_features(
        self, store_indices: np.ndarray, store: Store | None = None
    ) -> IndexedArray:
        """Returns the preset's features `[n, 1, 1, width]` for `store`, by default the run's.

        Only the entries at `store_indices` are valid.
        """
        encoder = self._frozen_backbone.create_encoder(self._worker_group)
        cache = FeatureCache(encoder, self._cache_directory, self._worker_group.all_gather)
        return cache.extract_from_store(store or self.store, store_indices)

    def create_backbone(self) -> Backbone:
        """Returns a new backbone for training."""
        if self.preset is None:
            return BACKBONES[self._backbone_name]()
        if self.is_frozen:
            return FeatureAdapter(self.preset.width)
        return KerasHubBackbone(self._backbone_name, self.preset.input_size, self._is_legacy)

    @functools.cached_property
    def _frozen_backbone(self) -> FrozenBackbone:
        assert self.preset is not None
        return FrozenBackbone.from_preset(self.preset, self._resize_spec.size, self._runtime)

    @functools.cached_property
    def frozen_preprocessor(self) -> Preprocessor:
        return Preprocessor(self._resize_spec, self._frozen_backbone)

    @functools.cached_property
    def trained_preprocessor(self) -> Preprocessor:
        """The preprocessor that precedes the result of `create_backbone` in an export."""
        return self.frozen_preprocessor if self.is_frozen else Preprocessor(self._resize_spec)


def _build_fixed_ranges(limits: tuple[float, ...]) -> tuple[IntensityRange, ...]:
    if not limits:
        return ()
    low, high = map(float, limits)
    return tuple(IntensityRange(name, low, high, is_fixed=True) for name in SAMPLE_TYPES)
