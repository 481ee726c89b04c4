"""One runtime of pretrained.py, in a process of its own: from image files to labels.

    python benchmarks/speed/pretrained_runtimes.py RUNTIME PRESET MODEL_DIRECTORY

For each JSON list of paths on standard input, it prints the seconds that classifying them took.
The peers read one central crop of each image, as the publisher's preprocessing does, and apply a
linear head whose weights are arbitrary, since they do not affect the time.
"""

import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# OpenVINO sends usage data on import unless this optional package is missing.
sys.modules["openvino_telemetry"] = None

BATCH_SIZE = 8
NUM_CLASSES = 10
_SHORTER_SIDE, _CROP_SIZE = 256, 224
_MEAN, _DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def preprocess_images(images):
    """Returns float32 `[n, 3, 224, 224]`, as the publisher's image processor does."""
    crops = []
    for image in images:
        scale = _SHORTER_SIDE / min(image.size)
        width, height = (round(length * scale) for length in image.size)
        left, top = (width - _CROP_SIZE) // 2, (height - _CROP_SIZE) // 2
        resized = image.resize((width, height), Image.Resampling.BICUBIC)
        crops.append(resized.crop((left, top, left + _CROP_SIZE, top + _CROP_SIZE)))
    pixels = (np.asarray(crops, np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def load_torch_module(preset):
    """Returns the publisher's network, as a module from preprocessed pixels to features."""
    import torch

    if preset.startswith("timm/"):
        import timm

        return timm.create_model(f"hf_hub:{preset}", pretrained=True, num_classes=0).eval()
    import transformers

    class ClassToken(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = transformers.AutoModel.from_pretrained(preset)

        def forward(self, pixels):
            return self.network(pixel_values=pixels).pooler_output

    return ClassToken().eval()


def get_onnx_path(preset, directory):
    """Returns the network as `torch.onnx.export` writes it, and exports it on the first call."""
    path = directory / "peer.onnx"
    if not path.exists():
        import torch

        example = (torch.zeros(2, 3, _CROP_SIZE, _CROP_SIZE),)
        shapes = [{0: torch.export.Dim("batch")}]
        module = load_torch_module(preset)
        torch.onnx.export(module, example, path, input_names=["pixels"], dynamic_shapes=shapes)
    return str(path)


def load_pytorch(preset, _directory):
    import torch

    module = torch.inference_mode()(load_torch_module(preset).forward)
    if preset.startswith("timm/"):
        return lambda images: module(torch.from_numpy(preprocess_images(images))).numpy()
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(preset)
    return lambda images: module(processor(images, return_tensors="pt").pixel_values).numpy()


def load_onnxruntime(preset, directory):
    import onnxruntime

    session = onnxruntime.InferenceSession(get_onnx_path(preset, directory))
    return lambda images: session.run(None, {"pixels": preprocess_images(images)})[0]


def load_openvino(preset, directory):
    import openvino

    model = openvino.Core().compile_model(get_onnx_path(preset, directory), "CPU")
    return lambda images: model(preprocess_images(images))[0]


PEERS = {"pytorch": load_pytorch, "onnxruntime": load_onnxruntime, "openvino": load_openvino}


def create_peer_timer(embed):
    def time_peer(paths):
        start = time.perf_counter()
        for batch in itertools.batched(paths, BATCH_SIZE, strict=False):
            features = embed([Image.open(path).convert("RGB") for path in batch])
            (features @ np.ones((features.shape[1], NUM_CLASSES), np.float32)).argmax(1)
        return time.perf_counter() - start

    return time_peer


def create_classifier_timer(directory):
    from plml_tf import FewShotClassifier

    classifier = FewShotClassifier.load(directory / "run" / "export")

    def time_classifier(paths):
        with tempfile.TemporaryDirectory() as empty_cache:
            os.environ["XDG_CACHE_HOME"] = empty_cache
            start = time.perf_counter()
            classifier.predict(paths)
            return time.perf_counter() - start

    return time_classifier


def main(runtime, preset, directory):
    with contextlib.redirect_stdout(sys.stderr):  # Exporters print their progress.
        if runtime in PEERS:
            time_job = create_peer_timer(PEERS[runtime](preset, Path(directory)))
        else:
            time_job = create_classifier_timer(Path(directory))
    for line in sys.stdin:
        print(time_job(json.loads(line)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
