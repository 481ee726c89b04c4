"""One update of MAML, ANIL, BOIL or their GP variants, with torchmeta or higher."""

import importlib
from collections import OrderedDict

import higher
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.speed.peers.networks import (
    META,
    compile_for_speed,
    create_backbone,
    create_conv_batch_norm,
    load_images,
    meta,
)
from benchmarks.speed.timing import PICKS, QUERIES, WAYS, StepTimer

apply_inner_step = importlib.import_module(
    "torchmeta.utils.gradient_based"
).gradient_update_parameters

INNER_LEARNING_RATE = 0.5


class Network(meta.MetaModule):
    def __init__(self, job, library):
        super().__init__()
        self.backbone = create_backbone(job, library, track_statistics=False)
        self.map_shape = self.backbone(torch.zeros(2, 3, job.size, job.size)).shape[1:]
        self.head = library.Linear(self.map_shape.numel(), WAYS)
        self.adapted_prefix = {"maml": "", "anil": "head", "boil": "backbone"}[
            job.name.removeprefix("gp_")
        ]


class TorchmetaNetwork(Network):
    """`torch.compile` cannot differentiate twice, so only the outer pass is compiled."""

    def __init__(self, job):
        super().__init__(job, META)
        self.outer_backbone = (
            compile_for_speed(self.backbone.forward) if job.tuned else self.backbone
        )

    def bind_weights(self, weights, run_backbone):
        """Returns a function from images to (feature_maps, logits)."""

        def call(images):
            feature_maps = run_backbone(images, self.get_subdict(weights, "backbone"))
            return feature_maps, self.head(
                feature_maps.flatten(1), self.get_subdict(weights, "head")
            )

        return call

    def adapt(self, images=None, labels=None):
        weights = OrderedDict(self.meta_named_parameters())
        if images is not None:
            adapted_weights = OrderedDict(
                (k, v) for k, v in weights.items() if k.startswith(self.adapted_prefix)
            )
            loss = functional.cross_entropy(
                self.bind_weights(weights, self.backbone)(images)[1], labels
            )
            weights |= apply_inner_step(self, loss, adapted_weights, INNER_LEARNING_RATE)
        return self.bind_weights(weights, self.outer_backbone)


class HigherNetwork(Network):
    def __init__(self, job):
        super().__init__(job, nn)

    def forward(self, images):
        feature_maps = self.backbone(images)
        return feature_maps, self.head(feature_maps.flatten(1))

    def adapt(self, images=None, labels=None):
        if images is None:
            return self
        adapted_weights = [
            value for name, value in self.named_parameters() if name.startswith(self.adapted_prefix)
        ]
        inner_optimizer = torch.optim.SGD(adapted_weights, INNER_LEARNING_RATE)
        with higher.innerloop_ctx(self, inner_optimizer, copy_initial_weights=False) as (
            adapted,
            optimizer,
        ):
            optimizer.step(functional.cross_entropy(adapted(images)[1], labels))
        return adapted


def create_length_scale_network(map_shape):
    layers = []
    for input_channels, output_channels in ((map_shape[0], 64), (64, 1)):
        layers += [
            *create_conv_batch_norm(input_channels, output_channels, nn, False),
            nn.ReLU(),
            nn.MaxPool2d(2, padding=1),
        ]
    feature_count = nn.Sequential(*layers)(torch.zeros(2, *map_shape))[0].numel()
    return nn.Sequential(
        *layers, nn.Flatten(), nn.Linear(feature_count, 8), nn.ReLU(), nn.Linear(8, 1)
    )


def propagate_labels(feature_maps, length_scales, labels):
    features = feature_maps.flatten(1) / length_scales(feature_maps)
    affinity = torch.exp(-torch.cdist(features, features).square() / (2 * features.shape[1]))
    is_neighbor = torch.zeros_like(affinity).scatter(1, affinity.topk(20).indices, 1.0)
    affinity = affinity * (is_neighbor + is_neighbor.T > 0)
    degrees = affinity.sum(1).rsqrt()
    seeds = functional.pad(functional.one_hot(labels, WAYS).float(), (0, 0, 0, WAYS * QUERIES))
    normalized = degrees * affinity * degrees[:, None]
    # The _ex variants skip a check that would wait for a GPU.
    identity = torch.eye(len(feature_maps), device=feature_maps.device)
    return torch.linalg.solve_ex(identity - 0.99 * normalized, seeds).result


def compute_episode_loss(network, length_scales, images, shots):
    classes = torch.arange(WAYS, device=images.device).repeat(shots + QUERIES)
    support, query = images[: WAYS * shots], images[WAYS * shots :]
    labels, query_labels = classes[: len(support)], classes[len(support) :]
    graph_loss = 0.0
    if length_scales:
        graph_network = (
            network.adapt() if network.adapted_prefix == "head" else network.adapt(support, labels)
        )
        scores = propagate_labels(graph_network(images)[0], length_scales, labels)
        graph_loss = functional.cross_entropy(scores, classes)
        pseudo_labels = scores[len(support) :].argmax(1)
        support, labels = (
            torch.cat([support, query[:PICKS]]),
            torch.cat([labels, pseudo_labels[:PICKS]]),
        )
    return (
        functional.cross_entropy(network.adapt(support, labels)(query)[1], query_labels)
        + graph_loss
    )


def create_update_function(job):
    """Returns a function that runs one update on `job.tasks` batches of images."""
    network = (HigherNetwork if job.library == "higher" else TorchmetaNetwork)(job)
    length_scales = (
        create_length_scale_network(network.map_shape) if job.name.startswith("gp_") else None
    )
    modules = nn.ModuleList(filter(None, [network, length_scales])).to(job.device)
    for_cuda_graph = job.tuned and job.device == "cuda"
    options = {"fused": True, "capturable": True} if for_cuda_graph else {}
    optimizer = torch.optim.Adam(modules.parameters(), **options)

    def update(tasks):
        optimizer.zero_grad()
        for images in tasks:
            (compute_episode_loss(network, length_scales, images, job.shots) / job.tasks).backward()
        optimizer.step()

    return update


def train(job, timer):
    base, rng = load_images(job, "base"), np.random.default_rng(0)
    update = create_update_function(job)

    def sample_episode():
        image_indices = rng.permutation(base.shape[1])[: job.shots + QUERIES, None]
        episode = torch.from_numpy(base[rng.permutation(len(base))[:WAYS], image_indices])
        images = episode.to(job.device).flatten(0, 1).permute(0, 3, 1, 2)
        return (images if job.tuned else images.contiguous()) / 255

    while True:
        update(sample_episode() for _ in range(job.tasks))
        timer.tick()


def time_job(job):
    train(job, StepTimer())
