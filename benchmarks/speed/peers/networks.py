"""Conv4 and ResNet12 built from PyTorch's layers or torchmeta's, optionally compiled."""

import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

# torchmeta's datasets need an old torchvision, so its packages are imported without their __init__.
(_TORCHMETA_DIRECTORY,) = importlib.util.find_spec("torchmeta").submodule_search_locations
for name, path in (
    ("torchmeta", _TORCHMETA_DIRECTORY),
    ("torchmeta.utils", f"{_TORCHMETA_DIRECTORY}/utils"),
):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
meta = importlib.import_module("torchmeta.modules")

_LAYER_NAMES = ("Sequential", "Conv2d", "BatchNorm2d", "Linear")
META = types.SimpleNamespace(**{name: getattr(meta, f"Meta{name}") for name in _LAYER_NAMES})
WIDTHS = {"conv4": 64, "resnet12": 512}


def load_images(job, split):
    return np.load(Path(job.temp_directory, f"{split}{job.size}.npy"), mmap_mode="r")


def create_conv_batch_norm(input_channels, output_channels, library, track_statistics):
    conv = library.Conv2d(input_channels, output_channels, 3, padding=1, bias=False)
    return conv, library.BatchNorm2d(output_channels, track_running_stats=track_statistics)


class ResidualBlock(meta.MetaModule):
    def __init__(self, input_channels, output_channels, library, track_statistics):
        super().__init__()
        layers = []
        for width in (input_channels, output_channels):
            layers += [
                *create_conv_batch_norm(width, output_channels, library, track_statistics),
                nn.ReLU(),
            ]
            if track_statistics:
                layers.append(nn.Dropout2d(0.1))
        self.branch = library.Sequential(
            *layers,
            *create_conv_batch_norm(output_channels, output_channels, library, track_statistics),
        )
        self.shortcut = library.Conv2d(input_channels, output_channels, 1)

    def forward(self, feature_maps, params=None):
        branch, shortcut = (
            {"params": self.get_subdict(params, name)} if params else {}
            for name in ("branch", "shortcut")
        )
        total = self.branch(feature_maps, **branch) + self.shortcut(feature_maps, **shortcut)
        return functional.max_pool2d(total.relu(), 3, 2, 1)


def create_backbone(job, library=nn, track_statistics=True):
    """Returns a module from images to feature maps. `library` is `torch.nn` or `META`."""
    if job.network == "resnet12":
        widths = zip((3, 64, 128, 256), (64, 128, 256, 512), strict=True)
        layers = [
            ResidualBlock(input_channels, output_channels, library, track_statistics)
            for input_channels, output_channels in widths
        ]
    else:
        layers = []
        for input_channels in (3, 64, 64, 64):
            layers += [
                *create_conv_batch_norm(input_channels, 64, library, track_statistics),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ]
    network = library.Sequential(*layers)
    return network.to(memory_format=torch.channels_last) if job.tuned else network


def compile_for_speed(function):
    """Returns `function` compiled for channels-last bfloat16, with float32 inputs and outputs."""
    compiled = torch.compile(function, dynamic=False)

    def call(images, *arguments):
        with torch.autocast(images.device.type, torch.bfloat16):
            return compiled(
                images.contiguous(memory_format=torch.channels_last), *arguments
            ).float()

    return call


class Embedding(nn.Module):
    """Maps images to pooled feature vectors."""

    def __init__(self, job):
        super().__init__()
        self.layers = nn.Sequential(create_backbone(job), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        if job.network == "resnet12":
            self.layers.extend([nn.BatchNorm1d(512), nn.ReLU()])
        self.forward = compile_for_speed(self.layers.forward) if job.tuned else self.layers.forward
