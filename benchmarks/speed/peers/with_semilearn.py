"""FlexMatch with semilearn's datasets, loaders, step and hooks."""

import numpy as np
import torch
from semilearn import get_config
from semilearn.algorithms.flexmatch import FlexMatch
from semilearn.core.hooks import Hook
from semilearn.datasets.augmentation import RandAugment
from semilearn.datasets.cv_datasets.datasetbase import BasicDataset
from torch import nn
from torchvision import transforms

from benchmarks.speed.peers.networks import WIDTHS, Embedding, load_images
from benchmarks.speed.timing import StepTimer

NUM_CLASSES, LABELS_PER_CLASS = 64, 20


class Classifier(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.embed, self.head = Embedding(job), nn.Linear(WIDTHS[job.network], NUM_CLASSES)

    def forward(self, images):
        features = self.embed(images)
        return {"feat": features, "logits": self.head(features)}


class TimingHook(Hook):
    def __init__(self, timer):
        self.timer = timer

    def after_train_step(self, algorithm):
        self.timer.tick()


def create_datasets(job):
    def create_transform(*strong):
        crop = transforms.RandomCrop(job.size, padding=4, padding_mode="reflect")
        return transforms.Compose(
            [crop, transforms.RandomHorizontalFlip(), *strong, transforms.ToTensor()]
        )

    base = load_images(job, "base")
    labeled, unlabeled_images = (
        part.reshape(-1, *base.shape[2:]) for part in np.split(base, [LABELS_PER_CLASS], 1)
    )
    labels = np.arange(NUM_CLASSES).repeat(LABELS_PER_CLASS)
    supervised = BasicDataset("flexmatch", labeled, labels, NUM_CLASSES, create_transform())
    unlabeled = BasicDataset(
        "flexmatch",
        unlabeled_images,
        None,
        NUM_CLASSES,
        create_transform(),
        True,
        create_transform(RandAugment(3, 5)),
    )
    return {"train_lb": supervised, "train_ulb": unlabeled, "eval": supervised, "test": None}


def train(job, timer):
    if job.device == "cpu":
        torch.Tensor.cuda = lambda tensor, *_: tensor  # It sends every batch to a GPU.

    class ArrayFlexMatch(FlexMatch):
        def set_dataset(self):
            datasets = create_datasets(job)
            self.args.ulb_dest_len = len(datasets["train_ulb"])
            return datasets

    settings = {"algorithm": "flexmatch", "num_classes": NUM_CLASSES, "batch_size": 64, "uratio": 7}
    settings |= {"epoch": 1, "num_train_iter": 1000, "num_eval_iter": 10_000, "ema_m": 0.999}
    # When tuned, it runs the weak views separately and without gradients, as this package does.
    settings |= {
        "num_workers": job.num_workers or 1,
        "distributed": False,
        "use_cat": not job.tuned,
    }
    algorithm = ArrayFlexMatch(get_config(settings), lambda **_: Classifier(job).to(job.device))
    # Its timer needs a GPU, and the other three write files.
    excluded_hooks = ("TimerHook", "LoggingHook", "CheckpointHook", "EvaluationHook")
    algorithm._hooks = [
        hook for hook in algorithm._hooks if type(hook).__name__ not in excluded_hooks
    ]
    algorithm.register_hook(TimingHook(timer), None, "LOWEST")
    algorithm.train()


def time_job(job):
    train(job, StepTimer())
