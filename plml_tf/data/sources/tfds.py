"""Reads an image classification dataset from tensorflow-datasets."""

import io
from collections.abc import Iterator
from pathlib import Path

import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder, registered

from plml_tf.data.sources.source import EncodedImage, Source
from plml_tf.errors import UserError, format_suggestion

# Other splits, such as Omniglot's small1, repeat images of these.
_MAIN_SPLITS = {"train", "validation", "test"}


def open_tfds_source(name: str) -> Source:
    """Opens a dataset and merges its splits, because few-shot learning splits by class."""
    builder = _prepare_builder(name)
    features = builder.info.features
    image_key, label_key = (builder.info.supervised_keys or ("image", "label"))[:2]
    for key, feature_type in (
        (image_key, tfds.features.Image),
        (label_key, tfds.features.ClassLabel),
    ):
        if not (
            isinstance(key, str) and key in features and isinstance(features[key], feature_type)
        ):
            raise UserError(f"tfds:{name} has no {feature_type.__name__} feature called {key!r}.")
    splits = sorted(_MAIN_SPLITS.intersection(builder.info.splits) or builder.info.splits)

    def read_images() -> Iterator[EncodedImage]:
        for split in splits:
            dataset = builder.as_dataset(
                split=split,
                decoders={image_key: tfds.decode.SkipDecoding()},
                read_config=tfds.ReadConfig(try_autocache=False),
            )
            pairs = dataset.map(lambda example: (example[image_key], example[label_key]))
            batches = pairs.batch(256).as_numpy_iterator()
            examples = (pair for batch in batches for pair in zip(*batch, strict=True))
            for index, (encoded, label) in enumerate(examples):
                if label >= 0:  # Some test splits withhold their labels.
                    yield EncodedImage(f"{split}/{index}", int(label), io.BytesIO(encoded))

    data_directory = Path(builder.data_dir).resolve()
    listing = sorted(
        (path.name, path.stat().st_size, path.stat().st_mtime_ns)
        for path in data_directory.glob("*")
    )
    image_count = sum(builder.info.splits[split].num_examples for split in splits)
    return Source(
        ascii((str(data_directory), listing)),
        list(features[label_key].names),
        image_count,
        read_images,
    )


def _prepare_builder(name: str) -> tfds.core.DatasetBuilder:
    # Local files come first, because `tfds.builder` may use the network even if they exist.
    try:
        return read_only_builder.builder_from_files(name)
    except registered.DatasetNotFoundError:
        pass
    except ValueError as error:
        raise UserError(f"tfds:{name} is not the name of a dataset.") from error
    catalog = tfds.list_builders(with_community_datasets=False)
    if name.partition(":")[0].partition("/")[0] not in catalog:
        raise UserError(
            f"tfds:{name} is neither prepared in TFDS_DATA_DIR nor in the tensorflow-datasets "
            f"catalog.{format_suggestion(name, catalog)}"
        )
    try:
        builder = tfds.builder(name)
        builder.download_and_prepare()
    except Exception as error:  # Each dataset's download code raises its own error types.
        raise UserError(
            f"tfds:{name} could not be downloaded and prepared: {error}\n"
            "If you have the images, set data.path to the directory of their class directories."
        ) from error
    return builder
