"""Computes reference features for `preset_features`. It runs in the peers' environment.

python -m benchmarks.accuracy.publisher_features OUTPUT.npz IMAGE...
"""

import sys

import numpy as np
import timm
import torch
import transformers
from PIL import Image


def embed_dinov2(images):
    name = "facebook/dinov2-small"
    model = transformers.AutoModel.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    uncropped = processor(images, do_resize=False, do_center_crop=False, return_tensors="pt")
    cropped = processor(images, return_tensors="pt")
    return [model(**inputs).pooler_output for inputs in (uncropped, cropped)]


def embed_resnet18(images):
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    settings = timm.data.resolve_data_config({}, model=model)
    transforms = [timm.data.create_transform(**settings | crop) for crop in ({"crop_pct": 1}, {})]
    return [model(torch.stack([transform(image) for image in images])) for transform in transforms]


if __name__ == "__main__":
    output, *paths = sys.argv[1:]
    images = [Image.open(path).convert("RGB") for path in paths]
    with torch.no_grad():
        np.savez(
            output,
            dinov2=torch.stack(embed_dinov2(images)),
            resnet18=torch.stack(embed_resnet18(images)),
        )
