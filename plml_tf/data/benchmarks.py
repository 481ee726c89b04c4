"""The published benchmarks: the origin of their images, and their class splits."""

import dataclasses
import re
import tomllib
from pathlib import Path
from typing import Any

_CLASS_LISTS = tomllib.loads(Path(__file__).with_name("benchmark_classes.toml").read_text("utf-8"))


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """A dataset and its class split.

    Attributes:
        origin, layouts: For messages: the source of the images, and the supported file layouts.
        tfds_name: Its name in tensorflow-datasets, if it is available there.
        settings: Overrides of the default settings.
    """

    name: str
    title: str
    origin: str
    layouts: str
    tfds_name: str = ""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def split_class_names(self) -> list[list[str]]:
        """The names of the base, validation and novel classes."""
        return [_CLASS_LISTS[self.name][split].split() for split in ("base", "validation", "novel")]

    @property
    def class_names(self) -> list[str]:
        return sorted(name for split in self.split_class_names for name in split)

    @property
    def default_path(self) -> str:
        return f"tfds:{self.tfds_name}" if self.tfds_name else ""

    def format_instructions(self) -> str:
        return f"{self.title} comes from {self.origin}. Its directory must contain {self.layouts}."


def get_class_words(class_name: str) -> str:
    """Returns `house finch` for `n01532829`, `train/house_finch` and `047.House_Finch`."""
    leaf = class_name.rpartition("/")[2]
    words = _CLASS_LISTS["imagenet_words"].get(leaf) or re.sub(r"^\d+\.(?=\D)", "", leaf)
    return " ".join(words.replace("_", " ").lower().split())


_CIFAR = "CIFAR-100 (Krizhevsky, 2009; cs.toronto.edu/~kriz/cifar.html)"
_IMAGENET = "ImageNet (image-net.org), whose terms keep it out of tensorflow-datasets' downloads"
_CIFAR_SETTINGS = {"data.image_size": 32}

BENCHMARKS = {
    benchmark.name: benchmark
    for benchmark in (
        Benchmark(
            "cifar_fs",
            "CIFAR-FS",
            _CIFAR,
            "a directory for each class",
            "cifar100",
            _CIFAR_SETTINGS,
        ),
        Benchmark(
            "fc100", "FC100", _CIFAR, "a directory for each class", "cifar100", _CIFAR_SETTINGS
        ),
        Benchmark(
            "cub",
            "CUB",
            "Caltech-UCSD Birds-200-2011 (vision.caltech.edu/datasets/cub_200_2011)",
            "a directory for each class, such as 001.Black_footed_Albatross",
            "caltech_birds2011",
            # Its smallest class has 41 images.
            {"data.test_per_class": 10, "eval.unlabeled": 20, "eval.dirichlet": 0.0},
        ),
        Benchmark(
            "mini_imagenet",
            "miniImageNet",
            _IMAGENET,
            "a directory for each class, such as n01532829; or images/ beside train.csv, val.csv "
            "and test.csv; or mini-imagenet-cache-{train,val,test}.pkl; or "
            "mini-imagenet-{train,val,test}.npz",
        ),
        Benchmark(
            "tiered_imagenet",
            "tieredImageNet",
            _IMAGENET,
            "a directory for each class, such as n01530575; or {train,val,test}_images_png.pkl "
            "beside {train,val,test}_labels.pkl",
            settings={"data.test_per_class": 200},
        ),
    )
}
