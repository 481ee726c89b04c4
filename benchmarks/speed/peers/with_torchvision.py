"""Reads a directory once with `ImageFolder`, using one loader process per core."""

import os

from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.speed.timing import time_once


def time_job(job):
    path, size = (job.cifar, 32) if job.name == "pngs" else (job.photos, 84)
    steps = [transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()]

    def read_all_images():
        images = datasets.ImageFolder(path, transforms.Compose(steps))
        for _ in DataLoader(images, batch_size=50, num_workers=os.cpu_count()):
            pass

    time_once(read_all_images)
