"""Training and test episodes with easyfsl's sampler, classifier and `evaluate`."""

import torch
from easyfsl.datasets import FeaturesDataset, FewShotDataset
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Sampler

from benchmarks.speed.peers.networks import WIDTHS, Embedding, load_images
from benchmarks.speed.timing import QUERIES, WAYS, StepTimer

SHOTS = 5

# TaskSampler passes an argument that current PyTorch does not accept.
Sampler.__init__ = lambda *_, **__: None


class ArrayDataset(FewShotDataset):
    """Images that are already decoded and resized, like those of this package's store."""

    def __init__(self, by_class):
        self.pixels, self.images_per_class = (
            by_class.reshape(-1, *by_class.shape[2:]),
            by_class.shape[1],
        )

    def __getitem__(self, index):
        return torch.tensor(self.pixels[index]).permute(
            2, 0, 1
        ) / 255, index // self.images_per_class

    def __len__(self):
        return len(self.pixels)

    def get_labels(self):
        return [index // self.images_per_class for index in range(len(self))]


def create_episode_loader(dataset, episode_count, **options):
    sampler = TaskSampler(dataset, WAYS, SHOTS, QUERIES, episode_count)
    collate = sampler.episodic_collate_fn
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **options)


def compute_propagator(features, alpha):
    """Avoids masked indexing and error checks, which would synchronize with a GPU."""
    count = len(features)
    distances = torch.cdist(features, features).square()
    identity = torch.eye(count, device=features.device)
    off_diagonal = distances.flatten()[1:].view(count - 1, count + 1)[:, :-1]
    affinity = torch.exp(-distances / off_diagonal.std()) * (1 - identity)
    scale = (1e-4 + affinity.sum(1)).rsqrt()
    return torch.linalg.inv_ex(identity - alpha * scale * affinity * scale[:, None]).inverse


class PLMLEP(nn.Module):
    """Noise dropout, the Transformer layer, both propagations and the base-class term."""

    def __init__(self, job):
        super().__init__()
        width = WIDTHS[job.network]
        self.embed, self.classifier = Embedding(job), nn.Linear(width, 64)
        self.transformer = nn.TransformerEncoderLayer(width, 8, width)
        seeds = torch.eye(WAYS)[:, None] * (torch.arange(SHOTS + QUERIES) < SHOTS)[:, None]
        self.seeds = nn.Buffer(seeds.flatten(0, 1))
        self.query_labels = nn.Buffer(torch.arange(WAYS).repeat_interleave(QUERIES - 1))

    def forward(self, support, labels, query, query_labels, classes):
        features = self.embed(torch.cat([support, query]))
        labels = torch.cat([labels, query_labels])
        base_loss = functional.cross_entropy(
            self.classifier(features), torch.as_tensor(classes, device=labels.device)[labels]
        )
        grid = features[labels.argsort()].reshape(WAYS, SHOTS + QUERIES, -1)
        order = (grid - grid[:, :1]).square().sum(-1).argsort(1)
        smoothed = self.transformer(grid.take_along_dim(order[..., None], 1).flatten(0, 1))
        propagator = compute_propagator(compute_propagator(smoothed, 0.5) @ smoothed, 0.2)
        scores = (propagator / propagator.sum(1, keepdim=True)) @ self.seeds
        logits = torch.log(scores + 1e-6).reshape(WAYS, -1, WAYS)[:, SHOTS:-1].flatten(0, 1)
        return functional.cross_entropy(logits, self.query_labels) + 0.1 * base_loss


class Proto(PrototypicalNetworks):
    def compute_loss(self, support, labels, query, query_labels, classes):
        self.process_support_set(support, labels)
        return functional.cross_entropy(self(query), query_labels)


def create_update_function(job):
    """Returns a function that runs one training step on an episode."""
    model = PLMLEP(job) if job.name == "plml_ep" else Proto(Embedding(job))
    model.to(job.device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, nesterov=True)

    def update(episode):
        optimizer.zero_grad()
        getattr(model, "compute_loss", model)(*episode).backward()
        optimizer.step()

    return update


def train(job, timer):
    update = create_update_function(job)
    options = {"num_workers": 2 * job.num_workers, "pin_memory": job.device == "cuda"}
    for *tensors, classes in create_episode_loader(
        ArrayDataset(load_images(job, "base")), 10_000, **options
    ):
        update([*(tensor.to(job.device) for tensor in tensors), classes])
        timer.tick()


def time_job(job):
    timer = StepTimer()
    if job.name == "test_images":
        model, dataset = Proto(Embedding(job)), ArrayDataset(load_images(job, "novel"))
        timed_count, total_count = 5, 1000
    elif job.name == "test_features":
        dataset = FeaturesDataset.from_dict({str(c): torch.rand(600, 64) for c in range(20)})
        model, timed_count, total_count = Proto(), 1000, 10_000
    else:
        return train(job, timer)
    loader = create_episode_loader(dataset, timed_count)
    while True:  # Every episode costs the same, so a sample is timed and extrapolated.
        evaluate(model, loader, "cpu", use_tqdm=False)
        timer.tick(total_count / timed_count)
